package workspace

import (
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/git/gitrepo"
	"github.com/sandbox/sandbox/internal/git/ignore"
	"github.com/sandbox/sandbox/internal/sys/fileops"
)

const (
	ignoreFile    = ".gitignore"
	maxIgnoreFile = 4 << 20
)

// toolCaches ignores the caches that tools keep in the home directory on the host. In a guest they move into the
// workspace, because that is a filesystem of its own, and no hard link can lead there from the home directory.
const toolCaches = "\n.pnpm-store/\n"

// An ignoreSource is one file of git's patterns.
type ignoreSource struct {
	Text string `cbor:"text"`
	// Lead is put before a path to match it against patterns from above the workspace.
	Lead    string `cbor:"lead"`
	AnyCase bool   `cbor:"anyCase"`
	// StartsRepository cancels all earlier sources, since a nested repository has its own rules.
	StartsRepository bool `cbor:"startsRepository"`
	// forGuest is the part of Text that the copy may hold.
	forGuest string
}

// ignores are the patterns in force in one directory, weakest first.
type ignores struct {
	layers []ignoreLayer
	// all is set in an ignored directory, which is entered only for its tracked files.
	all bool
}

// An ignoreLayer is a parsed ignoreSource that applies below dir.
type ignoreLayer struct {
	list      ignore.List
	dir, lead string
}

// with adds the sources that begin at dir.
func (in ignores) with(dir string, sources []ignoreSource) ignores {
	for _, source := range sources {
		if source.StartsRepository {
			in = ignores{}
		}
		in.layers = append(slices.Clip(in.layers), ignoreLayer{ignore.Parse(source.Text, source.AnyCase), dir, source.Lead})
	}
	return in
}

// match reports whether git ignores path. The last layer with a matching pattern decides.
func (in ignores) match(path string, isDir bool) bool {
	if in.all {
		return true
	}
	for _, layer := range slices.Backward(in.layers) {
		if matched, decided := layer.list.Match(layer.lead+below(layer.dir, path), isDir); decided {
			return matched
		}
	}
	return false
}

// below returns a path relative to a directory above it.
func below(dir, path string) string {
	if dir == "." {
		return path
	}
	return path[len(dir)+1:]
}

// readIgnoreFile returns the text of dir's .gitignore, or "" if there is none. Like git, it follows no link.
func readIgnoreFile(dir *os.Root) (string, error) {
	if info, err := dir.Lstat(ignoreFile); err != nil || !info.Mode().IsRegular() {
		return "", ignoreAbsent(err)
	}
	text, err := readUpTo(dir, ignoreFile, maxIgnoreFile+1)
	if len(text) > maxIgnoreFile {
		return "", fmt.Errorf("%w: %q may have %d MiB", ErrLimit, filepath.Join(dir.Name(), ignoreFile), maxIgnoreFile>>20)
	}
	if err != nil {
		return "", &fs.PathError{Op: "read", Path: filepath.Join(dir.Name(), ignoreFile), Err: fileops.Cause(err)}
	}
	return string(text), nil
}

// readUpTo returns at most limit bytes of a file.
func readUpTo(dir *os.Root, name string, limit int64) ([]byte, error) {
	file, err := dir.OpenFile(name, os.O_RDONLY|fileops.NonBlock, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, limit))
}

// outerSources returns the patterns that reach the directory at prefix from the repository's excludes and from
// the directories above, and whether those patterns ignore that whole directory.
func outerSources(repo *gitrepo.Repo, prefix string) (sources []ignoreSource, ignored bool, _ error) {
	excludes, shareable, err := repo.Excludes()
	if err != nil {
		return nil, false, err
	}
	sources = []ignoreSource{{
		Text: excludes + toolCaches, Lead: prefix, AnyCase: repo.IgnoresCase(), StartsRepository: true,
		forGuest: shareable + toolCaches,
	}}
	inForce := ignores{}.with(".", []ignoreSource{{Text: excludes, AnyCase: repo.IgnoresCase()}})
	for dir, rest := ".", prefix; rest != ""; {
		root, err := os.OpenRoot(filepath.Join(repo.Top, dir))
		if err != nil {
			return nil, false, err
		}
		source := ignoreSource{AnyCase: repo.IgnoresCase()}
		source.Text, err = readIgnoreFile(root)
		root.Close()
		if err != nil {
			return nil, false, err
		}
		inForce = inForce.with(dir, []ignoreSource{source})
		source.Lead = rest
		source.forGuest = source.Text
		_, rest, _ = strings.Cut(rest, "/")
		dir = prefix[:len(prefix)-len(rest)-1]
		sources = append(sources, source)
		ignored = ignored || inForce.match(dir, true)
	}
	return sources, ignored, nil
}

// guestExcludes returns the text of the guest's info/exclude, so that git there ignores what the patterns
// outside the copy ignore.
func guestExcludes(sources []ignoreSource) string {
	var text strings.Builder
	for _, source := range sources {
		if source.Lead == "" {
			text.WriteString(source.forGuest + "\n")
		} else {
			text.WriteString(ignore.Unanchored(source.forGuest))
		}
	}
	return text.String()
}
