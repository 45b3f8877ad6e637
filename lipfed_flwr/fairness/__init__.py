"""The paper's mathematics: subgroup metrics, references and the barrier. No Flower, no Ray."""
