"""Every private name that we use of torch and of transformers, so that an upgrade has one place to look for each."""
