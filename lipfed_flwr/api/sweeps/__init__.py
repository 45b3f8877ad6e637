"""Many runs side by side: `compare`, and `tune`, which ends in a comparison."""
