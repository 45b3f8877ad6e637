"""Reading images, and turning them into examples."""
