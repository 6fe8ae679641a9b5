"""Flax classifiers and detector components. The layers of the classifiers have the same names as in timm."""

from jaxdet.nn.backbone import Backbone
from jaxdet.nn.classifiers.base import Classifier, scale_pixels
from jaxdet.nn.classifiers.labels import find_classes
from jaxdet.nn.classifiers.mobilenet import MobileNetV3, MobileNetV3Head, MobileNetV3Trunk
from jaxdet.nn.classifiers.resnet import ResNet, ResNetHead, ResNetTrunk
from jaxdet.nn.classifiers.textbook import TextbookNet
from jaxdet.nn.classifiers.vgg import VGG, VGGHead, VGGTrunk
from jaxdet.nn.dense_to_conv import ConvolutionalNet, convolutionalize
from jaxdet.nn.freezing import Frozen, freeze
from jaxdet.nn.heads import BoxHead, ProposalHead, WindowHead
from jaxdet.nn.linen import LinenBackbone
from jaxdet.nn.neck import Neck

__all__ = [
    "VGG",
    "Backbone",
    "BoxHead",
    "Classifier",
    "ConvolutionalNet",
    "Frozen",
    "LinenBackbone",
    "MobileNetV3",
    "MobileNetV3Head",
    "MobileNetV3Trunk",
    "Neck",
    "ProposalHead",
    "ResNet",
    "ResNetHead",
    "ResNetTrunk",
    "TextbookNet",
    "VGGHead",
    "VGGTrunk",
    "WindowHead",
    "convolutionalize",
    "find_classes",
    "freeze",
    "scale_pixels",
]
