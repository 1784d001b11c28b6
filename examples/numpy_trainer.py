"""A trainer of your own on `forward()`: softmax regression on scikit-learn's digits, in NumPy.

python examples/numpy_trainer.py
"""

import numpy as np
from sklearn.datasets import load_digits

from prefetch import DataLayer, Transform, open_source

digits = load_digits()
train, test = open_source((digits.images, digits.target)).split_off(0.2, by_class=True)
normalise = Transform(mean_value=5, std_value=6)
weights = np.zeros((64, 10), np.float32)

with DataLayer(train, 64, normalise) as layer:
    for _ in range(1500):
        data, label = layer.forward()
        pixels = data.reshape(len(data), -1)
        odds = np.exp(pixels @ weights)
        error = odds / odds.sum(1, keepdims=True) - np.eye(10)[label]
        weights -= 0.3 * pixels.T @ error / len(data)

with DataLayer(test, 100, normalise, phase="TEST") as layer:
    right = sum(((x.reshape(len(x), -1) @ weights).argmax(1) == y).sum() for x, y in layer)
print(f"accuracy {right / len(test):.3f}")
