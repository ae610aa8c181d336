"""The workloads' models, as a user would write them in Keras."""

from workloads import BLOCKS, CLASSES, HEADS, INNER_WIDTH, WIDTH, WORKLOADS

from tff_clientdp.runtime import tf

layers = tf.keras.layers


def keras_model(name: str) -> tf.keras.Model:
    workload = WORKLOADS[name]
    inputs = tf.keras.Input([workload.tokens] if workload.tokens else [28, 28, 1])
    if name == "transformer":
        return tf.keras.Model(
            inputs, layers.Dense(CLASSES)(_transformer(inputs, workload.vocabulary))
        )
    if name == "CNN":
        body = [
            *(layers.Conv2D(8, 3, activation="relu"), layers.MaxPooling2D()),
            *(layers.Conv2D(16, 3, activation="relu"), layers.MaxPooling2D()),
            *(layers.Flatten(), layers.Dense(32, "relu")),
        ]
    elif name == "GRU":
        body = [layers.Embedding(workload.vocabulary, 16), layers.GRU(64)]
    elif name == "embedding":
        mean = layers.GlobalAveragePooling1D()
        body = [layers.Embedding(workload.vocabulary, 16), mean, layers.Dense(32, "relu")]
    else:
        body = [layers.Flatten(), *(layers.Dense(width, "relu") for width in workload.hidden)]
    return tf.keras.Sequential([inputs, *body, layers.Dense(CLASSES)])


class Positions(layers.Layer):
    def build(self, shape: tuple) -> None:
        self.table = self.add_weight(name="table", shape=shape[1:], initializer="uniform")

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return inputs + self.table


def _transformer(tokens: tf.Tensor, vocabulary: int) -> tf.Tensor:
    x = Positions()(layers.Embedding(vocabulary, WIDTH)(tokens))
    for _ in range(BLOCKS):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(HEADS, WIDTH // HEADS)(x, x))
        x = layers.LayerNormalization()(
            x + layers.Dense(WIDTH)(layers.Dense(INNER_WIDTH, "relu")(x))
        )
    return layers.GlobalAveragePooling1D()(x)
