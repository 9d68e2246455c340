"""What can be checked of the AMD back end with AMD's own tools and no GPU."""
