"""The matrices and the solver behind `ut.sparse`."""
