import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tf_policy_dists as tpd
from tf_policy_dists.training.networks.builder import NetworkBuilder
from tf_policy_dists.training.settings.networks import NetworkSettings


@pytest.mark.parametrize(
    ("encoder", "side", "features"),
    [
        ("simple", 84, 9 * 9 * 32),
        ("nature_cnn", 84, 7 * 7 * 64),
        ("nature_cnn", 36, 1 * 1 * 64),
        ("resnet", 84, 11 * 11 * 32),
        ("match3", 5, 1 * 1 * 144),
        ("fully_connected", 5, 5 * 5 * 3),
    ],
)
def test_an_image_encoder_gives_the_features_of_its_published_layers(encoder, side, features):
    head, images = tpd.MultiCategoricalHead([2]), spaces.Box(0, 255, (side, side, 3), np.uint8)
    NetworkBuilder(NetworkSettings(vis_encode_type=encoder, num_layers=0)).policy(
        images, None, head
    )
    assert head.count_params() == 2 * (features + 1)


def test_no_standard_network_registers_a_gradient_which_would_keep_its_graph_alive():
    parts = {"eye": (4, 4, 1), "goal": (1,), "things": (2, 2)}
    space = spaces.Dict({key: spaces.Box(-1, 1, shape) for key, shape in parts.items()})
    settings = NetworkSettings(
        vis_encode_type="resnet",
        hidden_units=2,
        goal_observations="goal",
        variable_length_observations="things",
    )
    model = NetworkBuilder(settings).policy(space, None, tpd.MultiCategoricalHead([2]))
    features = keras.Model(model.input, model.layers[-1].input)
    batch = {"observation": {key: tf.zeros((1, *shape)) for key, shape in parts.items()}}
    graph = tf.function(features, autograph=False).get_concrete_function(batch).graph
    assert not [op.name for op in graph.get_operations() if "_gradient_op_type" in op.node_def.attr]
