from .checkpoint import load_checkpoint as load_checkpoint
from .drop_in import DiscreteOutputDistribution as DiscreteOutputDistribution
from .drop_in import GaussianDistribution as GaussianDistribution
from .drop_in import MultiCategoricalDistribution as MultiCategoricalDistribution
from .drop_in import OutputDistribution as OutputDistribution
from .unity_onnx.export import export_onnx as export_onnx
from .unity_process.process import UnityProcess as UnityProcess
