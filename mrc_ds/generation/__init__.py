"""`mrc-ds generate`: a language model writes questions about documents, or answers a user's."""
