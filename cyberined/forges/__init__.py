"""GitHub, GitLab and Gitea, behind one interface."""
