package gitrepo

import (
	"context"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/git/ignore"
	"github.com/sandbox/sandbox/provider"
)

// This file relates the files of a checkout to its last commit. Those differ even in a clean checkout, if it is sparse,
// has submodules, or converts files as it writes them.

const (
	maxCommittedFiles = 2_000_000
	// maxConversions bounds the lines of attributes that set a filter, an ident or an encoding, since each changed file
	// is tried against each.
	maxConversions = 10_000
)

// A Copy is what was copied of a checkout.
type Copy struct {
	Entries []Entry
	// IsLeftOut reports whether a path was not copied although the checkout has it.
	IsLeftOut func(path string) bool
	// Read returns the contents of one of the entries, or "" if it is larger than MaxObject.
	Read func(path string) (string, error)
}

// Continue makes f go on from f.History.Head, which must be set. It gives f the entries of that commit, with the
// changes that the copy really has.
func (r *Repo) Continue(ctx context.Context, f *Fresh, copied Copy) error {
	committed, err := f.History.files(ctx, f.Format)
	if err != nil {
		return err
	}
	indexed, err := r.indexEntries()
	if err != nil {
		return err
	}
	conversions, err := r.findConversions(copied)
	if err != nil {
		return err
	}
	f.History.Config += r.conversionSettings()
	f.Entries = nil
	f.IsClean = true
	submodules := map[string]bool{}
	for name, blob := range committed {
		submodules[name] = blob.Mode == Submodule
	}
	for _, e := range copied.Entries {
		if err := ctx.Err(); err != nil {
			return err
		}
		if isWithin(submodules, path.Dir(e.Path)) {
			continue
		}
		if err := f.addCopied(e, committed[e.Path], conversions); err != nil {
			return err
		}
		delete(committed, e.Path)
	}
	f.addAbsent(committed, indexed, copied)
	return nil
}

// addCopied adds the entry for a file of the copy. last is what the commit has at its path.
func (f *Fresh) addCopied(e Entry, last Blob, c conversions) error {
	isSameKind := (e.Mode == Link) == (last.Mode == Link)
	if last.ID != "" && last.Mode != Submodule && (isSameKind && !c.hasModes || last.Mode == Link && !c.hasLinks) {
		e.Mode = last.Mode
	}
	if last == (Blob{e.Mode, string(e.ID)}) {
		f.Entries = append(f.Entries, e)
		return nil
	}
	isFiltered := c.filtered.covers(e)
	isConverted, err := c.mayConvert(e)
	switch {
	case !isFiltered && !isConverted:
		f.Entries = append(f.Entries, e)
		f.IsClean = false
	case last.ID != "":
		// With no size or time, git compares the contents, and converts them itself. It would lack a filter's program.
		f.Entries = append(f.Entries, Entry{Path: e.Path, Mode: last.Mode, ID: []byte(last.ID), Skip: isFiltered})
	}
	return err
}

// addAbsent keeps those of the commit's files that the copy lacks although nobody has deleted them.
func (f *Fresh) addAbsent(absent map[string]Blob, indexed []Entry, copied Copy) {
	sparse, files, dirs := map[string]bool{}, map[string]bool{}, map[string]bool{}
	for _, e := range indexed {
		sparse[strings.TrimSuffix(e.Path, "/")] = e.Skip // a sparse index has whole directories
	}
	for _, e := range f.Entries {
		files[e.Path] = true
		for dir := path.Dir(e.Path); !dirs[dir]; dir = path.Dir(dir) {
			dirs[dir] = true
		}
	}
	for name, blob := range absent {
		isReplaced := dirs[name] || isWithin(files, name)
		if isReplaced || blob.Mode != Submodule && !isWithin(sparse, name) && !copied.IsLeftOut(name) {
			f.IsClean = false
			continue
		}
		f.Entries = append(f.Entries, Entry{Path: name, Mode: blob.Mode, ID: []byte(blob.ID), Skip: true})
	}
}

// isWithin reports whether set has a relative path, or a directory above it.
func isWithin(set map[string]bool, name string) bool {
	for name != "." && name != "/" && !set[name] {
		name = path.Dir(name)
	}
	return set[name]
}

// files returns the files of the current commit, by path.
func (h History) files(ctx context.Context, format Format) (map[string]Blob, error) {
	objects, err := OpenObjects(format, slices.Collect(maps.Keys(h.Objects)), func(name string) (File, error) {
		if h.Objects[name] == "" {
			return nil, fs.ErrNotExist
		}
		return os.Open(h.Objects[name])
	})
	if err != nil {
		return nil, err
	}
	defer objects.Close()
	id := format.ParseID(h.Head)
	if id == "" {
		return nil, errMalformed("HEAD")
	}
	commit, err := objects.Commit(ctx, id)
	if err != nil {
		return nil, err
	}
	files := map[string]Blob{}
	add := func(name string, _, blob Blob) { files[name] = blob }
	err = objects.Diff(ctx, "", commit.Tree, new(maxCommittedFiles), add)
	return files, err
}

// conversions say how the files of a checkout may differ from git's own copies.
type conversions struct {
	hasModes, hasLinks bool
	// convertsEndings says that some setting or attribute turns CRLF into LF.
	convertsEndings bool
	// filtered files pass through a program, such as git-lfs. rewritten ones have an ident or an encoding.
	filtered, rewritten attributePatterns
	// patterns counts those, against maxConversions.
	patterns int
	read     func(path string) (string, error)
}

// attributePatterns are the patterns that set an attribute, by the directory of their file.
type attributePatterns map[string][]ignore.List

func (all attributePatterns) covers(e Entry) bool {
	for dir, lists := range all {
		relative, isBelow := strings.CutPrefix(e.Path, dir)
		if !isBelow || e.Mode == Link {
			continue
		}
		for _, list := range lists {
			if matched, _ := list.Match(relative, false); matched {
				return true
			}
		}
	}
	return false
}

var (
	endingsAttribute = regexp.MustCompile(`\s(text|eol|crlf)\b`)
	filterAttribute  = regexp.MustCompile(`\sfilter=`)
	rewriteAttribute = regexp.MustCompile(`\s(ident\b|working-tree-encoding=)`)
)

func (r *Repo) findConversions(copied Copy) (conversions, error) {
	c := conversions{
		hasModes:        r.config.last("core.filemode") == "" || r.config.isTrue("core.filemode"),
		hasLinks:        r.config.last("core.symlinks") == "" || r.config.isTrue("core.symlinks"),
		convertsEndings: r.config.isTrue("core.autocrlf") || r.config.last("core.autocrlf") == "input",
		filtered:        attributePatterns{}, rewritten: attributePatterns{}, read: copied.Read,
	}
	for _, e := range copied.Entries {
		dir, name := path.Split(e.Path)
		if name != ".gitattributes" || e.Mode == Link {
			continue
		}
		text, err := copied.Read(e.Path)
		if err != nil {
			return c, err
		}
		for line := range strings.Lines(strings.TrimPrefix(text, "\ufeff")) {
			c.addAttributes(dir, line)
			if c.patterns > maxConversions {
				return c, fmt.Errorf("%w: attributes may convert files by %d patterns", provider.ErrLimit, maxConversions)
			}
		}
	}
	return c, nil
}

// addAttributes takes one line of the .gitattributes in dir, which is empty or ends in a slash.
func (c *conversions) addAttributes(dir, line string) {
	words := strings.Fields(line)
	if len(words) < 2 || words[0][0] == '#' {
		return
	}
	c.convertsEndings = c.convertsEndings || endingsAttribute.MatchString(line)
	if filterAttribute.MatchString(line) {
		c.patterns++
		c.filtered[dir] = append(c.filtered[dir], ignore.Parse(words[0], false))
	}
	if rewriteAttribute.MatchString(line) {
		c.patterns++
		c.rewritten[dir] = append(c.rewritten[dir], ignore.Parse(words[0], false))
	}
}

// mayConvert reports whether git, with no filter, might store other bytes than the file has.
func (c conversions) mayConvert(e Entry) (bool, error) {
	if e.Mode == Link || c.rewritten.covers(e) || !c.convertsEndings {
		return c.rewritten.covers(e), nil
	}
	text, err := c.read(e.Path)
	return HasCRLF(text), err
}

// HasCRLF reports whether contents are text with some lines that end in CRLF.
func HasCRLF(contents string) bool {
	return strings.Contains(contents, "\r\n") && !strings.Contains(contents, "\x00")
}

var settingWord = regexp.MustCompile(`^\w+$`)

// conversionSettings returns the configuration that makes another git read the checkout's files as this one does.
func (r *Repo) conversionSettings() string {
	var text strings.Builder
	text.WriteString("[core]\n")
	for _, name := range []string{"autocrlf", "eol", "filemode", "symlinks"} {
		if value := r.config.last("core." + name); settingWord.MatchString(value) {
			fmt.Fprintf(&text, "\t%s = %s\n", name, value)
		}
	}
	return text.String()
}
