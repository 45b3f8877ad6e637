"""regression and mixed: logistic regression by Newton's method, from sums over the sites."""
