"""A tree of files in a repository of its own, for tests that need no checkout and no commit."""

import pygit2


def tree_of(directory, files):
    repository, index = pygit2.init_repository(directory), pygit2.Index()
    for path, text in files.items():
        blob = repository.create_blob(text.encode())
        index.add(pygit2.IndexEntry(path, blob, pygit2.GIT_FILEMODE_BLOB))
    return str(index.write_tree(repository))
