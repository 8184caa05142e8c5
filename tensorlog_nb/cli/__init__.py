"""The magics and executable: parse a command line and display the result of one API call."""
