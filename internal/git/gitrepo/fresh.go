package gitrepo

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
)

const (
	userName  = "sandbox"
	userEmail = "sandbox@localhost"

	// freshConfig has git compare only sizes and modification times, since the index cannot know the inodes and
	// change times that the files will get.
	freshConfig = `[core]
	repositoryformatversion = %d
	bare = false
	filemode = true
	symlinks = true
	ignorecase = false
	autocrlf = false
	checkstat = minimal
	trustctime = false
[gc]
	auto = 0
[user]
	name = ` + userName + `
	email = ` + userEmail + "\n"

	// freshAttributes turns off every conversion, since the commit holds each file byte for byte.
	freshAttributes = "* -text -ident !eol !filter !working-tree-encoding\n"
)

// Fresh describes a new repository, whose checkout equals its last commit.
type Fresh struct {
	Format  Format
	Entries []Entry
	// Time is the time of the commit.
	Time     time.Time
	Excludes string
	// History, unless it is zero, comes before the commit.
	History History
	// IsClean says that Entries are those of History.Head, so that no commit is needed.
	IsClean bool
}

// Write stores the commit and its trees. It returns the other files of the git
// directory, by path.
func (f Fresh) Write(put Putter) (map[string]string, error) {
	slices.SortFunc(f.Entries, func(a, b Entry) int { return strings.Compare(a.Path, b.Path) })
	id, err := f.writeCommit(put)
	if err != nil {
		return nil, err
	}
	branch := f.History.Branch
	if f.History.Head == "" {
		branch = cmp.Or(branch, "refs/heads/main")
	}
	files := map[string]string{
		"HEAD": fmt.Sprintf("%x\n", id), "config": f.config(), "index": string(f.Format.index(f.Entries)),
		"info/exclude": f.Excludes,
	}
	if f.History.Head == "" {
		files["info/attributes"] = freshAttributes
	}
	if branch != "" {
		files[branch] = files["HEAD"]
		files["HEAD"] = "ref: " + branch + "\n"
	}
	var packed strings.Builder
	for _, name := range slices.Sorted(maps.Keys(f.History.Refs)) {
		fmt.Fprintln(&packed, f.History.Refs[name], name)
	}
	files["packed-refs"] = packed.String()
	files["shallow"] = f.History.Shallow
	maps.DeleteFunc(files, func(_, text string) bool { return text == "" })
	return files, nil
}

// writeCommit stores the trees and the commit, and returns the commit's id.
func (f Fresh) writeCommit(put Putter) ([]byte, error) {
	if f.IsClean {
		return []byte(f.Format.ParseID(f.History.Head)), nil
	}
	top, err := writeTree(f.Entries, 0, put)
	if err != nil {
		return nil, err
	}
	text := fmt.Appendf(nil, "tree %x\n", top)
	if f.History.Head != "" {
		text = fmt.Appendf(text, "parent %s\n", f.History.Head)
	}
	who := fmt.Sprintf("%s <%s> %d +0000", userName, userEmail, f.Time.Unix())
	return put("commit", fmt.Appendf(text, "author %[1]s\ncommitter %[1]s\n\nThe checkout as it was copied in\n", who))
}

// Uncommitted returns the commit that stands for a guest's work which is in no commit of its own.
func (f Format) Uncommitted(at time.Time) Commit {
	id := string(make([]byte, f.size()))
	return Commit{ID: id, Author: userName, Email: userEmail, Time: at, Message: "Work that was not committed"}
}

func (f Fresh) config() string {
	if f.Format == SHA256 {
		return fmt.Sprintf(freshConfig, 1) + "[extensions]\n\tobjectformat = sha256\n" + f.History.Config
	}
	return fmt.Sprintf(freshConfig, 0) + f.History.Config
}
