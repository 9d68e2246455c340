"""From text to text: generation, its settings, and drafts."""
