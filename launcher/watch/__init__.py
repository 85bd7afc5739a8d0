"""Events and a clock value to findings and one verdict. No I/O."""
