package workspace

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/sandbox/sandbox/internal/git/gitrepo"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// gitDirectory makes the guest's .git. Nothing of the host's .git is copied but the history, if that is asked for.
func (in *importer) gitDirectory(ctx context.Context, fresh gitrepo.Fresh) (merkle.Node, error) {
	texts, err := fresh.Write(in.putObject)
	if err != nil {
		return merkle.Node{}, err
	}
	files := map[string]merkle.Node{}
	add := func(path string, extents []merkle.Extent) {
		node := in.node("", 0o644, fixedTime)
		if path == "index" { // git rereads a file as new as the index, which an edit could leave with the same time
			node = in.node("", 0o644, fresh.Time)
		}
		node.Extents = extents
		files[path] = node
	}
	for path, text := range texts {
		_, writeErr := in.plain.Write([]byte(text))
		extents, err := in.plain.End()
		if err := errors.Join(writeErr, err); err != nil {
			return merkle.Node{}, err
		}
		add(path, extents)
	}
	for id, extents := range in.current.Loose {
		add(fmt.Sprintf("objects/%x/%x", id[:1], id[1:]), extents)
	}
	for name, onHost := range fresh.History.Objects {
		if _, made := files["objects/"+name]; made {
			continue
		}
		extents, err := in.historyFile(ctx, gitName+"/objects/"+name, onHost)
		if err != nil {
			return merkle.Node{}, fmt.Errorf("copy history: %w", err)
		}
		add("objects/"+name, extents)
	}
	return in.buildTree(gitName, files, "refs", "hooks")
}

// historyFile stores the host's object file onHost, or reuses the last capture's copy. path is its place in the guest.
func (in *importer) historyFile(ctx context.Context, path, onHost string) ([]merkle.Extent, error) {
	info, err := os.Stat(onHost)
	if err != nil {
		return nil, err
	}
	if err := in.count(info.Size()); err != nil {
		return nil, err
	}
	stored, known := in.cached(path, info)
	if !known {
		file, err := os.Open(onHost)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		copyErr := in.copy(ctx, in.plain, file, info.Size())
		stored.Extents, err = in.plain.End()
		if err := errors.Join(copyErr, err); err != nil {
			return nil, err
		}
		stored.Stamp = hostfs.StampOf(info)
		in.hasRead = true
	}
	in.addToMemo(path, stored)
	return stored.Extents, nil
}

// buildTree makes a directory from files, which are keyed by relative path. The subdirectories in always are
// made even if they are empty.
func (in *importer) buildTree(name string, files map[string]merkle.Node, always ...string) (merkle.Node, error) {
	var children []merkle.Node
	subdirs := map[string]map[string]merkle.Node{}
	for _, subdir := range always {
		subdirs[subdir] = map[string]merkle.Node{}
	}
	for path, node := range files {
		first, rest, deeper := strings.Cut(path, "/")
		switch {
		case !deeper:
			node.Name = first
			children = append(children, node)
		case subdirs[first] == nil:
			subdirs[first] = map[string]merkle.Node{rest: node}
		default:
			subdirs[first][rest] = node
		}
	}
	for subdir, inside := range subdirs {
		child, err := in.buildTree(subdir, inside)
		if err != nil {
			return child, err
		}
		children = append(children, child)
	}
	return in.directory(name, children)
}
