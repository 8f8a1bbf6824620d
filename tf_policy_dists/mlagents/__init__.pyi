from .checkpoint import load_checkpoint as load_checkpoint
from .distributions import DiscreteOutputDistribution as DiscreteOutputDistribution
from .distributions import GaussianDistribution as GaussianDistribution
from .distributions import MultiCategoricalDistribution as MultiCategoricalDistribution
from .distributions import OutputDistribution as OutputDistribution
from .unity_onnx import export_onnx as export_onnx
from .unity_process import UnityProcess as UnityProcess
