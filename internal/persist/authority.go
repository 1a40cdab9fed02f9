package persist

import (
	"bytes"
	"maps"
	"path"
	"slices"

	"github.com/sandbox/sandbox/internal/proto/cabundle"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// storeDirs hold the system's trust stores, and the policies of browsers.
var storeDirs = []string{
	"/etc/ssl", "/etc/pki", "/etc/ca-certificates", "/var/lib/ca-certificates", path.Dir(cabundle.Anchor),
	"/etc/chromium", "/etc/opt", "/etc/firefox",
}

// maxLeftOutBytes bounds what an authorityFilter remembers. Past it, the filter leaves no more files out, and only
// takes the authority out of their contents.
const maxLeftOutBytes = 16 << 20

// An authorityFilter is a [provider.TreeWriter] that takes the gateway's authority out of a guest's files, where the
// agent has put it. See [cabundle.Authority]. The caller must call flush at the end.
type authorityFilter struct {
	to        provider.TreeWriter
	authority cabundle.Authority
	policies  map[string][]byte
	// dir is the guest's path of the tree. isLayer says that a file which is left out shows the one underneath.
	dir     string
	isLayer bool

	// held is the file that is being read, if that may be a store.
	held *heldFile
	// addedDirs are the agent's directories that nothing has needed so far, parents first.
	addedDirs []provider.Entry
	// opaqueDirs are the directories that may be above a store, and hide what is underneath.
	opaqueDirs map[string]bool
	// leftOut has the files that were left out, by path, since a later name may be a hard link to one.
	leftOut      map[string]*heldFile
	leftOutBytes int
}

type heldFile struct {
	entry    provider.Entry
	contents []byte
	// writtenAs is set once a file that was left out has been passed on under another of its names.
	writtenAs string
}

// withoutAuthority returns a writer that passes the tree at dir on to w, and the function that ends the tree.
func (r *saveTx) withoutAuthority(dir string, isLayer bool, w provider.TreeWriter) (provider.TreeWriter, func() error) {
	nothing := func() error { return nil }
	identity, _ := r.description.Get().Settings.Identity() // with a damaged one, no gateway has been opened
	if identity == nil || r.isForMemory {
		return w, nothing
	}
	authority, err := cabundle.NewAuthority(identity.Certificate(), r.lease.ID)
	if err != nil {
		return w, func() error { return err }
	}
	f := newAuthorityFilter(authority, dir, isLayer, w)
	return f, f.flush
}

func newAuthorityFilter(
	authority cabundle.Authority, dir string, isLayer bool, w provider.TreeWriter,
) *authorityFilter {
	return &authorityFilter{
		to: w, authority: authority, policies: authority.Policies(), dir: dir, isLayer: isLayer,
		opaqueDirs: map[string]bool{}, leftOut: map[string]*heldFile{},
	}
}

func (f *authorityFilter) Entry(e provider.Entry) error {
	if e.Omitted != nil && f.held != nil && f.held.entry.Path == e.Path {
		f.held = nil // it is incomplete
	}
	if err := f.flush(); err != nil {
		return err
	}
	name := path.Join(f.dir, e.Path)
	isInStoreDir := slices.ContainsFunc(storeDirs, func(dir string) bool { return tree.Within(dir, name) })
	switch {
	case e.Omitted != nil || e.Removed:
	case e.SameAs != "":
		if original := f.leftOut[e.SameAs]; original != nil {
			return f.writeOtherName(original, e.Path)
		}
	case e.Mode.IsDir():
		if e.Path != "." && f.isAddedDir(name, e) {
			f.addedDirs = append(f.addedDirs, e)
			return nil
		}
		f.noteOpaque(e)
	case e.Target != "":
		if isInStoreDir && cabundle.IsOwnFile(e.Target) && f.leaveOut(&heldFile{entry: e}) {
			return nil
		}
	case e.Mode.IsRegular() && (isInStoreDir || path.Base(name) == cabundle.KeyStoreName):
		f.held = &heldFile{entry: e}
		return nil
	}
	return f.writeEntry(e)
}

// isAddedDir reports whether the agent has made a directory, and the guest has changed nothing about it. name is its
// path in the guest.
func (f *authorityFilter) isAddedDir(name string, e provider.Entry) bool {
	isAsAdded := e.ModTime.Equal(cabundle.AddedDirTime) && e.Mode.Perm() == 0o755 && e.UID == 0
	if !isAsAdded || len(f.addedDirs) == maxAddedDirs {
		return false
	}
	files := append(slices.Collect(maps.Keys(f.policies)), cabundle.Anchor, cabundle.InDirectory)
	return slices.ContainsFunc(files, func(file string) bool { return tree.Within(name, file) })
}

// leaveOut remembers a file that is not passed on. It reports false if there is no room for that.
func (f *authorityFilter) leaveOut(file *heldFile) bool {
	const overhead = 8 << 10 // for the entry
	if f.leftOutBytes > maxLeftOutBytes || len(file.entry.Xattrs) > 0 {
		return false
	}
	f.leftOutBytes += cap(file.contents) + overhead
	f.leftOut[file.entry.Path] = file
	return true
}

// writeOtherName passes on a hard link to a file that was left out. The first such name becomes the file.
func (f *authorityFilter) writeOtherName(original *heldFile, name string) error {
	if original.writtenAs != "" {
		return f.writeEntry(provider.Entry{Path: name, SameAs: original.writtenAs})
	}
	original.writtenAs = name
	original.entry.Path = name
	return f.writeFile(*original)
}

// maxAddedDirs is more than the agent makes, and maxOpaqueDirs more than an ordinary guest has.
const maxAddedDirs, maxOpaqueDirs = 64, 1 << 12

// noteOpaque remembers a directory that is opaque, unless it lies in another. With too many, all count as opaque.
func (f *authorityFilter) noteOpaque(e provider.Entry) {
	if !e.Opaque || f.isUnderOpaqueDir(e.Path) {
		return
	}
	f.opaqueDirs[e.Path] = true
	if len(f.opaqueDirs) > maxOpaqueDirs {
		f.opaqueDirs["."] = true
	}
}

func (f *authorityFilter) isUnderOpaqueDir(name string) bool {
	for name != "." && name != "/" {
		name = path.Dir(name)
		if f.opaqueDirs[name] {
			return true
		}
	}
	return false
}

func (f *authorityFilter) Data(p []byte) error {
	if f.held != nil && len(f.held.contents)+len(p) <= cabundle.MaxStoreSize {
		f.held.contents = append(f.held.contents, p...)
		return nil
	}
	if err := f.release(); err != nil {
		return err
	}
	return f.to.Data(p)
}

func (f *authorityFilter) Hole(size int64) error {
	if err := f.release(); err != nil {
		return err
	}
	return f.to.Hole(size)
}

// release passes on the start of a held file that has turned out to be no store.
func (f *authorityFilter) release() error {
	held := f.held
	f.held = nil
	if held == nil {
		return nil
	}
	return f.writeFile(*held)
}

// flush ends the held file: it is left out, or passed on without the authority.
func (f *authorityFilter) flush() error {
	held := f.held
	f.held = nil
	if held == nil {
		return nil
	}
	inGuest := held.entry
	inGuest.Path = path.Join(f.dir, inGuest.Path)
	rest, isUnchanged := f.authority.RemoveFrom(inGuest, held.contents)

	policy, isPolicy := f.policies[inGuest.Path]
	heldOnlyAuthority := len(rest) < len(held.contents) && len(bytes.TrimSpace(rest)) == 0
	isAgents := isPolicy && bytes.Equal(policy, held.contents) || heldOnlyAuthority && cabundle.IsOwnFile(inGuest.Path)
	isUnderneath := isUnchanged && f.isLayer && !f.isUnderOpaqueDir(held.entry.Path)
	held.contents = rest
	if (isAgents || isUnderneath) && f.leaveOut(held) {
		return nil
	}
	return f.writeFile(*held)
}

func (f *authorityFilter) writeFile(file heldFile) error {
	if err := f.writeEntry(file.entry); err != nil || len(file.contents) == 0 {
		return err
	}
	return f.to.Data(file.contents)
}

// writeEntry passes e on, after any of addedDirs that it lies in.
func (f *authorityFilter) writeEntry(e provider.Entry) error {
	isParent := func(dir provider.Entry) bool { return tree.Within("/"+dir.Path, "/"+e.Path) }
	for _, dir := range f.addedDirs {
		if !isParent(dir) {
			continue
		}
		if err := f.to.Entry(dir); err != nil {
			return err
		}
	}
	f.addedDirs = slices.DeleteFunc(f.addedDirs, isParent)
	return f.to.Entry(e)
}
