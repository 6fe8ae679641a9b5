from .architectures import ARCHITECTURES as ARCHITECTURES
from .detectors import load_detector as load_detector
from .detectors import save_detector as save_detector
from .importers.timm import load_classifier as load_classifier
