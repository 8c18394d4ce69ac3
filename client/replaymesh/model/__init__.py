"""Private. What the other layers talk about: settings, schemas, batches and the buffer's config."""
