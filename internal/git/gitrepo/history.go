package gitrepo

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// History is what another repository needs in order to have the same commits.
type History struct {
	// Refs holds the branches, remote branches and tags, with ids in hexadecimal.
	Refs map[string]string
	// Branch is the full name of the current branch, or "" if HEAD is detached. Head is the current commit, or ""
	// before the first commit.
	Branch, Head string
	// Shallow lists the commits whose parents were never fetched.
	Shallow string
	// Config has the remotes and what each branch follows, without credentials.
	Config string
	// Objects gives the host's file for each path under "objects".
	Objects map[string]string
}

var (
	refKinds   = []string{"refs/heads/", "refs/remotes/", "refs/tags/"}
	objectID   = regexp.MustCompile(`^[0-9a-f]{40}([0-9a-f]{24})?$`)
	objectFile = regexp.MustCompile(`^([0-9a-f]{2}/[0-9a-f]{38,62}|pack/\w+-[0-9a-f]+\.(pack|idx|promisor))$`)
)

// History returns the repository's refs and object files. It reads the refs before it lists the objects, so
// that a commit made meanwhile leaves no ref dangling.
func (r *Repo) History() (History, error) {
	h := History{Refs: map[string]string{}, Config: r.remotes(), Objects: map[string]string{}}
	if storage := r.config.last("extensions.refstorage"); storage != "" && storage != "files" {
		return h, fmt.Errorf("%w: history cannot be copied from refs stored as %.40q", errors.ErrUnsupported, storage)
	}
	head, err := readFile(filepath.Join(r.Dir, "HEAD"))
	if err != nil {
		return h, err
	}
	shallow, err := readFile(filepath.Join(r.Common, "shallow"))
	if err != nil {
		return h, err
	}
	if err := h.readRefs(r.Common); err != nil {
		return h, err
	}
	h.Head = strings.TrimSpace(head)
	if !slices.ContainsFunc(strings.Fields(shallow), func(id string) bool { return !objectID.MatchString(id) }) {
		h.Shallow = shallow // a file with anything but ids may be a link to some other file of the host's
	}
	branch, isSymbolic := strings.CutPrefix(h.Head, "ref: ")
	if isSymbolic && strings.HasPrefix(branch, refKinds[0]) && fs.ValidPath(branch) {
		h.Branch = branch
		h.Head = h.Refs[branch]
	} else if !objectID.MatchString(h.Head) {
		return h, errMalformed(filepath.Join(r.Dir, "HEAD"))
	}
	return h, h.listObjects(filepath.Join(r.Common, "objects"), map[string]bool{})
}

// readRefs fills h.Refs from packed-refs and then from the loose refs, which take precedence.
func (h History) readRefs(common string) error {
	add := func(name, id string) {
		isWanted := slices.ContainsFunc(refKinds, func(kind string) bool { return strings.HasPrefix(name, kind) })
		if isWanted && objectID.MatchString(id) && !strings.HasSuffix(name, ".lock") {
			h.Refs[name] = id
		}
	}
	packed, err := readFile(filepath.Join(common, "packed-refs"))
	if err != nil {
		return err
	}
	for line := range strings.Lines(packed) {
		id, name, _ := strings.Cut(strings.TrimSpace(line), " ")
		add(name, id)
	}
	return eachFile(filepath.Join(common, "refs"), func(name, path string) error {
		id, err := readFile(path)
		add("refs/"+name, strings.TrimSpace(id))
		return err
	})
}

// listObjects fills h.Objects from an objects directory and from its alternates. seen guards against loops.
func (h History) listObjects(dir string, seen map[string]bool) error {
	dir = resolved(dir)
	if seen[dir] {
		return nil
	}
	seen[dir] = true
	alternates, err := readFile(filepath.Join(dir, "info", "alternates"))
	if err != nil {
		return err
	}
	for line := range strings.Lines(alternates) {
		line = strings.TrimRight(line, "\r\n")
		if line == "" || line[0] == '#' {
			continue
		}
		if err := h.listObjects(joinUnlessAbs(dir, line), seen); err != nil {
			return err
		}
	}
	return eachFile(dir, func(name, path string) error {
		if objectFile.MatchString(name) {
			h.Objects[name] = path
		}
		return nil
	})
}

// eachFile calls visit for each regular file below dir, with its name relative to dir and its full path.
func eachFile(dir string, visit func(name, path string) error) error {
	return fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil {
			return fmt.Errorf("%s: %w", dir, err)
		}
		if !entry.Type().IsRegular() {
			return nil
		}
		return visit(name, filepath.Join(dir, name))
	})
}
