package jailfs

import (
	"io/fs"
	"os"
	"path"
	"slices"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/fileops"
)

// An inode is a file's device and number on the host.
type inode = [2]uint64

// lowerLinks is what a layer knows of the hard links in its lower directory. Such a file is copied up under all its
// names at once, so that they stay one file.
type lowerLinks struct {
	// names is nil until the first such file is copied up, since filling it takes a walk of the whole directory.
	names map[inode][]string
	// hidden counts the names that each file has lost.
	hidden map[inode]uint64
}

// noteHidden counts the loss of one name of a lower file that has several.
func (l *lowerLinks) noteHidden(info fs.FileInfo) {
	id, isShared := fileops.SharedInode(info)
	if !isShared || info.IsDir() {
		return
	}
	if l.hidden == nil {
		l.hidden = map[inode]uint64{}
	}
	l.hidden[id]++
}

// RemovedNames returns how many of a file's hard links the guest has removed, which the host still counts.
func (fsys *FS) RemovedNames(info fs.FileInfo) (count uint64) {
	id, isShared := fileops.SharedInode(info)
	if !isShared {
		return 0
	}
	fsys.mu.Lock()
	defer fsys.mu.Unlock()
	for _, m := range fsys.layers {
		count = max(count, m.links.hidden[id]) // two layers may lie over one directory
	}
	return count
}

// otherNamesLocked returns the names besides rel under which the guest sees a file of the lower directory.
func (m *mount) otherNamesLocked(rel string, info fs.FileInfo) ([]string, error) {
	id, isShared := fileops.SharedInode(info)
	if !isShared || info.IsDir() {
		return nil, nil
	}
	if m.links.names == nil {
		names := map[inode][]string{}
		if err := findLinks(m.lower, ".", names); err != nil {
			return nil, fileops.Cause(err)
		}
		m.links.names = names
	}
	return slices.DeleteFunc(slices.Clone(m.links.names[id]), func(name string) bool {
		_, err := m.Lstat(name)
		isCovered := err == nil
		return name == rel || isCovered || m.isHidden(name)
	}), nil
}

// findLinks adds to found the paths of the files under dir that have several names.
func findLinks(dir *os.Root, rel string, found map[inode][]string) error {
	names, err := tree.Names(dir)
	if err != nil {
		return err
	}
	for _, name := range names {
		info, err := dir.Lstat(name)
		if err != nil {
			return err
		}
		if !info.IsDir() {
			if id, isShared := fileops.SharedInode(info); isShared {
				found[id] = append(found[id], tree.Join(rel, name))
			}
			continue
		}
		inner, err := dir.OpenRoot(name)
		if os.IsPermission(err) {
			continue // the guest cannot look there either
		}
		if err != nil {
			return err
		}
		err = findLinks(inner, tree.Join(rel, name), found)
		inner.Close()
		if err != nil {
			return err
		}
	}
	return nil
}

// linkCopyLocked gives the new copy at rel, which was charged cost, its other names. If that fails it removes
// the copy, so that all the names are the lower directory's file again.
func (fsys *FS) linkCopyLocked(m *mount, rel string, others []string, cost int64) error {
	for i, name := range others {
		if err := fsys.addCopyNameLocked(m, rel, name); err != nil {
			for _, linked := range others[:i+1] {
				fsys.removeCopyLocked(m, linked, entryCost)
			}
			fsys.removeCopyLocked(m, rel, cost)
			return err
		}
	}
	if len(others) > 0 && fsys.needsSync() {
		return m.syncNames(path.Dir(rel))
	}
	return nil
}

// addCopyNameLocked makes name a hard link to the copy at rel.
func (fsys *FS) addCopyNameLocked(m *mount, rel, name string) error {
	if err := fsys.addCopyLocked(m, name, entryCost, func(draft string) error { return m.Link(rel, draft) }); err != nil {
		return err
	}
	if !fsys.needsSync() {
		return nil
	}
	return m.syncNames(path.Dir(name)) // a sync through another name would not reach this name
}

// removeCopyLocked removes rel from the upper directory, if it is there, and refunds cost.
func (fsys *FS) removeCopyLocked(m *mount, rel string, cost int64) {
	if m.Remove(rel) == nil {
		fsys.refundLocked(m, cost)
	}
}
