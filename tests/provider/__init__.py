"""What the GPU provider does besides computing: claiming, compiling, capturing and reporting."""
