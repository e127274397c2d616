"""Your own arrays, loss, optimizer, augmentation and block: python examples/own_parts.py"""

import flax.linen as nn
import jax
import optax
from sklearn.datasets import load_digits

import cifar_jax
from cifar_jax.models.resnet import BasicBlock


def focal_loss(logits: jax.Array, targets: jax.Array) -> jax.Array:
    return -(targets * (1 - nn.softmax(logits)) ** 2 * nn.log_softmax(logits)).sum(-1)


def speckle(key: jax.Array, images: jax.Array) -> jax.Array:
    return (images + 0.1 * jax.random.normal(key, images.shape)).clip(0, 1)


class SqueezeExcite(BasicBlock):
    def branch(self, x: jax.Array, train: bool) -> jax.Array:
        y = super().branch(x, train)
        squeezed = nn.relu(nn.Dense(y.shape[-1] // 4)(y.mean((1, 2), keepdims=True)))
        return y * nn.sigmoid(nn.Dense(y.shape[-1], name="excite")(squeezed))


digits = load_digits()
config = cifar_jax.get_config("resnet18")
config.update({"data": {"image_size": 8}, "augment": {"pad": 1, "flip": "none"}})
config.model.update(block=SqueezeExcite, depths=(1, 1), widths=(16, 32), stem_widths=(16,))
config.optimizer.learning_rate, config.train.epochs = 3e-3, 15
data = (digits.images * 15).astype("uint8"), digits.target
run = cifar_jax.train(
    config, "runs/own_parts", data=data, loss=focal_loss, optimizer=optax.lion, augment=speckle
)
print(f"Validation accuracy: {run.summary['val_accuracy']:.1%}")
