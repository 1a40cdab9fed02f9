package workspace

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"slices"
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
	loose := map[string][]string{} // the ids in each directory below "objects"
	for id := range in.current.Loose {
		dir := hex.EncodeToString([]byte(id[:1]))
		loose[dir] = append(loose[dir], id)
	}
	for name, onHost := range fresh.History.Objects {
		dir, base, _ := strings.Cut(name, "/")
		if _, isMade := in.current.Loose[in.format.ParseID(dir+base)]; isMade {
			continue
		}
		extents, err := in.historyFile(ctx, gitName+"/objects/"+name, onHost)
		if err != nil {
			return merkle.Node{}, fmt.Errorf("copy history: %w", err)
		}
		add("objects/"+name, extents)
		for _, id := range loose[dir] { // a directory that has files of the history is made afresh
			add(fmt.Sprintf("objects/%s/%x", dir, id[1:]), in.current.Loose[id].unpack())
		}
		delete(loose, dir)
	}
	for dir, ids := range loose {
		if files["objects/"+dir], err = in.fanout(ids); err != nil {
			return merkle.Node{}, err
		}
	}
	return in.buildTree(gitName, files, "refs", "hooks")
}

// fanout returns the directory of some loose objects whose ids start alike. Most are as the last capture made them.
func (in *importer) fanout(ids []string) (_ merkle.Node, err error) {
	slices.Sort(ids)
	sum := sha256.Sum256(fmt.Append(nil, in.opts.UID, in.opts.GID, " ", strings.Join(ids, "")))
	key := string(sum[:])
	dir, isKnown := in.old.Fanouts[key]
	if !isKnown || slices.ContainsFunc(ids, func(id string) bool { return in.written[id] }) {
		var children []merkle.Node
		for _, id := range ids {
			child := in.node(hex.EncodeToString([]byte(id[1:])), 0o644, fixedTime)
			child.Extents = in.current.Loose[id].unpack()
			children = append(children, child)
		}
		dir, err = in.directory("", children)
	}
	in.current.Fanouts[key] = dir
	return dir, err
}

// copied describes what a finished walk has stored.
func (w *walker) copied(ctx context.Context) gitrepo.Copy {
	leftOut := map[string]bool{}
	for _, left := range w.record.LeftOut {
		leftOut[left.Path] = true
	}
	return gitrepo.Copy{
		Entries:   w.entries,
		IsLeftOut: func(path string) bool { return within(leftOut, path) },
		Read: func(path string) (string, error) {
			file := merkle.Node{Extents: w.current.Files[path].Extents.unpack()}
			if file.Size() > gitrepo.MaxObject {
				return "", nil
			}
			var text strings.Builder
			err := w.tx.Copy(ctx, &text, file)
			return text.String(), err
		},
	}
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
		extents, err := in.plain.End()
		if err := errors.Join(copyErr, err); err != nil {
			return nil, err
		}
		stored.Extents = pack(extents)
		stored.Stamp = hostfs.StampOf(info)
		in.hasRead = true
	}
	in.addToMemo(path, stored)
	return stored.Extents.unpack(), nil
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
