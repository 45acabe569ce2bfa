//! Modules, layers, optimisers and weight files.
