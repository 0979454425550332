"""The paragraphs of a failure's text, in a file for each subject."""
