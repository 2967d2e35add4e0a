"""Small tools that every folder uses: errors, files, downloads and checks of options."""
