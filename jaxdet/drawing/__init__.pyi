from .boxes import class_color as class_color
from .boxes import draw_boxes as draw_boxes
from .error_analysis import draw_mistakes as draw_mistakes
from .heatmap import draw_heat as draw_heat
from .heatmap import window_heat as window_heat
from .image_files import save_picture as save_picture
from .precision_recall import plot_curves as plot_curves
from .training_curves import plot_training as plot_training
