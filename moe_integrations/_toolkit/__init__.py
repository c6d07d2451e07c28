"""All that adapters may use of the library. These modules only name it; they define nothing."""
