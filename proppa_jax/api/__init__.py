"""The public functions: arguments in, method chosen, labelled results out."""
