"""Made-up objects in pictures of 200 by 100 pixels, and what a fair detector finds of them."""

import numpy as np


def scenes(random, count, classes, noise=1.5):
    """For each picture, the rows of x1, y1, x2, y2, score and class that were found; and its label."""
    found, labels = [], []
    for _ in range(count):
        objects = random.integers(1, 6)
        corners = random.uniform(0, [140, 50], (objects + 2, 2))
        boxes = np.hstack([corners, corners + random.uniform(20, 50, corners.shape)])
        numbers = random.choice(classes, objects + 2)
        labels.append(np.column_stack([boxes, numbers, np.zeros((objects + 2, 2))])[:objects])
        scores = random.uniform(0.05, 0.99, objects + 2) * np.where(np.arange(objects + 2) < objects, 1, 0.5)
        rows = np.column_stack([boxes + random.normal(0, noise, boxes.shape), scores, numbers])
        found.append(rows[random.random(len(rows)) < 0.9])
    return found, labels
