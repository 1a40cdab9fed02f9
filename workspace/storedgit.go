package workspace

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/git/gitrepo"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/objects"
)

const (
	maxCommits = 1000
	// maxMessages bounds the authors and messages of a series, which are all in memory.
	maxMessages = 16 << 20
	// maxLoaded bounds what is loaded from the store to read one repository's objects.
	maxLoaded = 64 << 30
	// maxRefsFile bounds HEAD, a branch's file and packed-refs.
	maxRefsFile = 64 << 20
)

// A storedGit reads the .git at the top of a stored tree. It follows no link, and obeys no setting.
type storedGit struct {
	forest merkle.Forest
	format gitrepo.Format
	top    merkle.Node
}

// text returns the contents of a file in .git, or "" if there is no such file.
func (g storedGit) text(ctx context.Context, name string) (string, error) {
	return storedText(ctx, g.forest, g.top, gitName+"/"+name, maxRefsFile)
}

// storedText returns the contents of a regular file below top, or "" if there is none of at most limit bytes.
func storedText(ctx context.Context, forest merkle.Forest, top merkle.Node, name string, limit int64) (string, error) {
	file, _, err := forest.Lookup(top, name)
	if err != nil || file.Size() > limit {
		return "", err
	}
	var text strings.Builder
	err = forest.Copy(ctx, &text, file)
	return text.String(), err
}

// head returns the id of the current commit, or "" if there is none.
func (g storedGit) head(ctx context.Context) (string, error) {
	text, err := g.text(ctx, "HEAD")
	branch, isSymbolic := strings.CutPrefix(strings.TrimSpace(text), "ref: ")
	if !isSymbolic || !fs.ValidPath(branch) {
		return g.format.ParseID(text), err
	}
	if text, err = g.text(ctx, branch); err != nil || text != "" {
		return g.format.ParseID(text), err
	}
	packed, err := g.text(ctx, "packed-refs")
	for line := range strings.Lines(packed) {
		if id, name, _ := strings.Cut(strings.TrimSpace(line), " "); name == branch {
			return g.format.ParseID(id), err
		}
	}
	return "", err
}

// storedFileAt is a [gitrepo.File] that has nothing to close.
type storedFileAt struct{ io.ReaderAt }

func (storedFileAt) Close() error { return nil }

// objects returns the repository's objects, which must be closed.
func (g storedGit) objects(ctx context.Context) (*gitrepo.Objects, error) {
	dir, _, dirErr := g.forest.Lookup(g.top, gitName+"/objects")
	packDir, _, packsErr := g.forest.Lookup(dir, "pack")
	packs, err := g.forest.Children(packDir)
	if err := cmp.Or(dirErr, packsErr, err); err != nil {
		return nil, err
	}
	var names []string
	for _, file := range packs {
		names = append(names, "pack/"+file.Name)
	}
	files := newFinder(g.forest, dir)
	opener := g.forest.NewOpener(ctx, maxLoaded)
	return gitrepo.OpenObjects(g.format, names, func(name string) (gitrepo.File, error) {
		file, err := files.find(name)
		if err != nil || file.Name == "" {
			return nil, cmp.Or(err, fs.ErrNotExist)
		}
		return storedFileAt{opener.Open(file)}, nil
	})
}

// A finder looks up many paths in one stored tree, and reads each directory only once.
type finder struct {
	forest merkle.Forest
	top    merkle.Node
	listed map[objects.Ref]map[string]merkle.Node
}

func newFinder(forest merkle.Forest, top merkle.Node) finder {
	return finder{forest, top, map[objects.Ref]map[string]merkle.Node{}}
}

// find returns the node at a relative path, or the zero Node. It follows no link.
func (f finder) find(name string) (merkle.Node, error) {
	node := f.top
	for part := range strings.SplitSeq(name, "/") {
		if f.listed[node.List] == nil {
			children, err := childrenByName(f.forest, node)
			if err != nil {
				return merkle.Node{}, err
			}
			f.listed[node.List] = children
		}
		node = f.listed[node.List][part]
	}
	return node, nil
}

// commitsSince returns the commits from HEAD back along first parents, oldest first, that the repository given lacks.
// firstTree is the tree of the commit before them, or "".
func (g storedGit) commitsSince(
	ctx context.Context, objects *gitrepo.Objects, given storedGit,
) (commits []gitrepo.Commit, firstTree string, _ error) {
	known, err := given.objects(ctx)
	if err != nil {
		return nil, "", err
	}
	defer known.Close()
	id, err := g.head(ctx)
	if err != nil {
		return nil, "", err
	}
	for size := 0; id != ""; {
		isKnown, err := known.Has(id)
		if err != nil {
			return nil, "", err
		}
		if isKnown {
			break
		}
		if len(commits) == maxCommits {
			return nil, "", fmt.Errorf("%w: a series may have %d commits", ErrLimit, maxCommits)
		}
		commit, err := objects.Commit(ctx, id)
		if err != nil {
			return nil, "", err
		}
		size += len(commit.Author) + len(commit.Email) + len(commit.Message)
		if size > maxMessages {
			return nil, "", fmt.Errorf("%w: the messages of a series may have %d MiB", ErrLimit, maxMessages>>20)
		}
		commits = append(commits, commit)
		id = commit.Parent
	}
	slices.Reverse(commits)
	if id == "" {
		return commits, "", nil
	}
	first, err := known.Commit(ctx, id)
	return commits, first.Tree, err
}
