//! The scale that suits a data set's objects.
