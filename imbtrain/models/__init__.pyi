from .classifier import Classifier as Classifier
from .mlp import MLP as MLP
