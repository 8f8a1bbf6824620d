from . import losses as losses
from . import mlagents as mlagents
from . import training as training
from .acting.policy import Policy as Policy
from .distributions.base import Distribution as Distribution
from .distributions.continuous.beta import Beta as Beta
from .distributions.continuous.binned import Binned as Binned
from .distributions.continuous.clipped_gaussian import ClippedGaussian as ClippedGaussian
from .distributions.continuous.deterministic import Deterministic as Deterministic
from .distributions.continuous.dirichlet import Dirichlet as Dirichlet
from .distributions.continuous.gaussian import Gaussian as Gaussian
from .distributions.continuous.mixture import MixtureGaussian as MixtureGaussian
from .distributions.continuous.state_dependent import (
    StateDependentGaussian as StateDependentGaussian,
)
from .distributions.discrete.bernoulli import Bernoulli as Bernoulli
from .distributions.discrete.categorical import MultiCategorical as MultiCategorical
from .distributions.discrete.dependent import DependentCategorical as DependentCategorical
from .distributions.discrete.epsilon_greedy import EpsilonGreedy as EpsilonGreedy
from .distributions.discrete.gumbel_softmax import GumbelSoftmax as GumbelSoftmax
from .distributions.discrete.pointer import Pointer as Pointer
from .distributions.discrete.ranking import Ranking as Ranking
from .distributions.draw import Draw as Draw
from .distributions.random.noise import Noise as Noise
from .distributions.structured.composite import Composite as Composite
from .distributions.structured.parameterized import Parameterized as Parameterized
from .distributions.structured.per_unit import PerUnit as PerUnit
from .evaluation import evaluate as evaluate
from .layers.continuous.beta import BetaHead as BetaHead
from .layers.continuous.binned import BinnedHead as BinnedHead
from .layers.continuous.clipped_gaussian import ClippedGaussianHead as ClippedGaussianHead
from .layers.continuous.deterministic import DeterministicHead as DeterministicHead
from .layers.continuous.dirichlet import DirichletHead as DirichletHead
from .layers.continuous.gaussian import GaussianHead as GaussianHead
from .layers.continuous.mixture import MixtureGaussianHead as MixtureGaussianHead
from .layers.continuous.row_bounds import RowBoundsHead as RowBoundsHead
from .layers.continuous.state_dependent import (
    StateDependentGaussianHead as StateDependentGaussianHead,
)
from .layers.diagnostics import write_diagnostics as write_diagnostics
from .layers.discrete.bernoulli import BernoulliHead as BernoulliHead
from .layers.discrete.categorical import MultiCategoricalHead as MultiCategoricalHead
from .layers.discrete.dependent import DependentCategoricalHead as DependentCategoricalHead
from .layers.discrete.epsilon_greedy import EpsilonGreedyHead as EpsilonGreedyHead
from .layers.discrete.gumbel_softmax import GumbelSoftmaxHead as GumbelSoftmaxHead
from .layers.discrete.pointer import PointerHead as PointerHead
from .layers.discrete.ranking import RankingHead as RankingHead
from .layers.head import PolicyHead as PolicyHead
from .layers.outputs import HeadOutput as HeadOutput
from .layers.structured.composite import CompositeHead as CompositeHead
from .layers.structured.parameterized import ParameterizedHead as ParameterizedHead
from .layers.structured.per_unit import PerUnitHead as PerUnitHead
from .layers.tfp import TfpHead as TfpHead
from .logs.evaluation import evaluate_logs as evaluate_logs
from .model.fit.targets import Targets as Targets
from .model.policy_model import PolicyModel as PolicyModel
from .serving.export.litert import export_litert as export_litert
from .serving.export.onnx import export_onnx as export_onnx
from .serving.export.saved_model import export_saved_model as export_saved_model
from .serving.runtime.loading import load_policy as load_policy
from .spaces.actions import head_for_space as head_for_space
from .spaces.observations import inputs_for_space as inputs_for_space
from .training.callbacks.callback import Callback as Callback
from .training.demonstrations.loading import load_demonstrations as load_demonstrations
from .training.train import train as train

__version__: str
