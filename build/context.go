package build

import (
	"cmp"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/moby/patternmatcher"
	"github.com/moby/patternmatcher/ignorefile"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/internal/text/decode"
	"github.com/sandbox/sandbox/provider"
)

// contextFiles are the files of a build's context. They belong to root, and none is setuid or setgid.
type contextFiles struct {
	// root is nil if the build has no context.
	root *os.Root
	// ignored is nil if nothing is left out.
	ignored *patternmatcher.PatternMatcher
}

func (c contextFiles) lstat(name string) (file, error) {
	if c.root == nil {
		return file{}, fs.ErrNotExist
	}
	info, err := c.root.Lstat(name)
	if err != nil {
		return file{}, err
	}
	isSpecial := info.Mode()&(fs.ModeSocket|fs.ModeDevice) != 0
	if isHidden, err := c.isHidden(name, info); isHidden || isSpecial || err != nil {
		return file{}, cmp.Or(err, fs.ErrNotExist)
	}
	found := file{provider.Entry{Mode: info.Mode() &^ (fs.ModeSetuid | fs.ModeSetgid), ModTime: info.ModTime()}, info}
	if found.isLink() {
		found.Target, err = c.root.Readlink(name)
	}
	return found, err
}

// isHidden reports whether a name is ignored. A directory is not, if an exception brings back something in it.
func (c contextFiles) isHidden(name string, info fs.FileInfo) (bool, error) {
	if c.ignored == nil || name == "." {
		return false, nil
	}
	isIgnored, err := c.ignored.MatchesOrParentMatches(name)
	if !isIgnored || !info.IsDir() || !c.mayHaveExceptionIn(name) {
		return isIgnored, err
	}
	children, err := c.list(name)
	for _, child := range children {
		if _, err := c.lstat(path.Join(name, child)); !isAbsent(err) {
			return false, err
		}
	}
	return true, err
}

// mayHaveExceptionIn reports whether a pattern with "!" could match something in dir.
func (c contextFiles) mayHaveExceptionIn(dir string) bool {
	return slices.ContainsFunc(c.ignored.Patterns(), func(p *patternmatcher.Pattern) bool {
		fixed := p.String()
		if i := strings.IndexAny(fixed, `*?[\`); i >= 0 {
			fixed = fixed[:i]
		}
		return p.Exclusion() && (strings.HasPrefix(fixed, dir+"/") || strings.HasPrefix(dir+"/", fixed))
	})
}

func (c contextFiles) list(dir string) ([]string, error) {
	opened, err := c.open(dir)
	if err != nil {
		return nil, err
	}
	defer opened.Close()
	names, err := opened.Readdirnames(0)
	slices.Sort(names)
	return names, err
}

// open does not block, in case a FIFO has taken the file's place.
func (c contextFiles) open(name string) (*os.File, error) {
	return c.root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
}

// userXattrs returns the extended attributes that any owner could have given a file of the context.
func userXattrs(opened *os.File) (map[string][]byte, error) {
	return tree.ReadXattrs(opened, func(name string) bool {
		return strings.HasPrefix(name, "user.") && name != tree.OwnerAttribute && tree.KeepsXattr(name)
	})
}

// maxText bounds a Dockerfile, and its list of what to ignore.
const maxText = 16 << 20

// readText reads a file that a person has written.
func readText(in files, name string) (string, error) {
	opened, err := openRegular(in, name)
	if err != nil {
		return "", err
	}
	defer opened.Close()
	data, err := io.ReadAll(io.LimitReader(opened, maxText+1))
	if len(data) > maxText {
		return "", fmt.Errorf("%w: %s is larger than %d MiB", sandbox.ErrLimit, name, maxText>>20)
	}
	return decode.Text(data), err
}

// readFirst is readText for the first of the names that exists.
func readFirst(in files, names ...string) (name, text string, err error) {
	for _, name = range names {
		if text, err = readText(in, name); !isAbsent(err) {
			return name, text, err
		}
	}
	return names[0], "", err
}

// openContext opens the context, and returns the Dockerfile's text. It sets b.fileName.
func (b *builder) openContext() (dockerfile string, _ error) {
	if b.opts.Context == "" && b.opts.Dockerfile != nil {
		b.fileName = cmp.Or(b.opts.File, "Dockerfile")
		return decode.Text(b.opts.Dockerfile), nil
	}
	dir, err := hostfs.Resolve(b.opts.Context)
	if b.opts.Context == "" || err != nil {
		return "", errs.Invalidf("context", "%q is not a directory", b.opts.Context)
	}
	if err := b.host.CheckHostPath(dir); err != nil {
		return "", err
	}
	if b.context.root, err = os.OpenRoot(dir); err != nil {
		return "", errs.Invalid("context", err)
	}
	dockerfile, ownIgnore, err := b.readDockerfile(dir)
	if err != nil {
		return "", errs.Invalid("Dockerfile", err)
	}
	if ownIgnore == nil {
		_, text, err := readFirst(b.context, ".dockerignore", ".containerignore")
		if err != nil && !isAbsent(err) {
			return "", errs.Invalid(".dockerignore", err)
		}
		ownIgnore = &text
	}
	patterns, err := ignorefile.ReadAll(strings.NewReader(*ownIgnore))
	if err == nil && len(patterns) > 0 {
		b.context.ignored, err = patternmatcher.New(patterns)
	}
	if err != nil {
		return "", errs.Invalid(".dockerignore", err)
	}
	return dockerfile, nil
}

// readDockerfile returns the Dockerfile, and the list of what to ignore that is named after it, if there is one. A
// Dockerfile in the context may be a link, and cannot lead out of it.
func (b *builder) readDockerfile(contextDir string) (dockerfile string, ownIgnore *string, err error) {
	b.fileName = cmp.Or(b.opts.File, "Dockerfile")
	if b.opts.Dockerfile != nil {
		return decode.Text(b.opts.Dockerfile), nil, nil
	}
	in, names := b.context, []string{"Dockerfile", "Containerfile"}
	if b.opts.File != "" {
		named, err := hostfs.ResolveParent(b.opts.File)
		if err != nil {
			return "", nil, err
		}
		top := contextDir
		if !hostfs.Contains(contextDir, named) {
			top = filepath.Dir(named)
		}
		if in.root, err = os.OpenRoot(top); err != nil {
			return "", nil, err
		}
		defer in.root.Close()
		names = []string{relative(filepath.ToSlash(strings.TrimPrefix(named, top)))}
	}
	name, dockerfile, err := readFirst(in, names...)
	if isAbsent(err) {
		return "", nil, fmt.Errorf("there is no %s in %s, or it is a link that leads out", name, in.root.Name())
	}
	b.fileName = cmp.Or(b.opts.File, name)
	if _, text, ignoreErr := readFirst(in, name+".dockerignore", name+".containerignore"); ignoreErr == nil {
		ownIgnore = &text
	}
	return dockerfile, ownIgnore, err
}
