package workspace

import (
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// autorunNames matches the files that git, editors, shells, agents and CI systems run without being asked. No
// pattern has a slash, so a link in the place of a directory matches too.
var autorunNames = newNameList(strings.Fields(`
	.gitmodules .gitconfig .lfsconfig .githooks .git-hooks .hooks .husky .huskyrc* .pre-commit-config.y*ml
	lefthook* .lefthook* .overcommit.yml .lintstagedrc* lint-staged.config.* .simple-git-hooks*
	.envrc .envrc.* .direnv mise.toml mise.*.toml .mise .mise.* .rtx.toml .autoenv* .rvmrc .gdbinit .lldbinit .cargo
	.vscode *.code-workspace .idea .run .fleet .zed .helix .devcontainer .devcontainer.json .gitpod.yml
	.exrc .vimrc .lvimrc .nvimrc .nvim.lua .dir-locals.el .dir-locals-2.el *.sublime-project
	.claude .codex .cursor .gemini .mcp.json .windsurf .kiro .roo .continue .amazonq .opencode opencode.json*
	.aider.conf.yml
	.npmrc .yarnrc .yarnrc.yml pip.conf pip.ini .condarc nuget.config
	.github .gitlab .gitlab-ci.y*ml .gitea .forgejo .circleci .buildkite .travis.yml .drone.yml .woodpecker* .cirrus.*
	.semaphore .teamcity .tekton .builds .build.yml jenkinsfile* azure-pipelines*.y*ml .azure-pipelines
	bitbucket-pipelines.yml appveyor.yml .appveyor.yml cloudbuild.y*ml buildspec.y*ml`))

// An autorun knows which paths run by themselves on the host.
type autorun struct {
	// prefix is record.Prefix.
	prefix string
	// listed holds the folded paths that run by themselves, with all below them. above holds their parent directories.
	listed, above map[string]bool
}

func newAutorun(r record) autorun {
	a := autorun{r.Prefix, map[string]bool{}, map[string]bool{}}
	for _, name := range r.AutorunPaths {
		a.add(name)
	}
	return a
}

// add lists a path as running by itself.
func (a autorun) add(name string) {
	name = path.Clean(foldPath(name))
	a.listed[name] = true
	addParents(a.above, name)
}

// addParents adds each directory above a relative path to set.
func addParents(set map[string]bool, name string) {
	for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
		set[dir] = true
	}
}

// runs reports whether the file at name may run by itself.
func (a autorun) runs(name string) bool {
	return autorunNames.covers(a.prefix+name, false) || within(a.listed, path.Clean(foldPath(name)))
}

// covers is like runs, but also accepts a path that could stand in for such a file: a DOS short name, or a
// replacement of a directory above the file.
func (a autorun) covers(name string) bool {
	return a.runs(name) || mayBeShortName(name) || a.above[path.Clean(foldPath(name))]
}

// within reports whether a set holds a relative path, or a directory above it.
func within(set map[string]bool, name string) bool {
	for !set[name] && name != "." {
		name = path.Dir(name)
	}
	return set[name]
}

// looksLikeRepository reports whether git, run in a directory with these entries, might take it for a bare
// repository and obey its configuration. The caller passes the entries of both sides, since a removal may be
// skipped.
func looksLikeRepository(entries []merkle.Node) bool {
	var head, other bool
	for _, entry := range entries {
		name := foldPath(entry.Name)
		head = head || name == "head" && !entry.Mode.IsDir()
		other = other || slices.Contains([]string{"objects", "refs", "commondir", "config"}, name)
	}
	return head && other
}

// findAutorunPaths returns the paths in the checkout that run by themselves although autorunNames does not
// match them: those that gitAutorunPaths lead to, and those behind any of links that runs by itself.
func findAutorunPaths(r record, gitAutorunPaths, links []string) (listed []string) {
	known := newAutorun(r)
	follow := func(start string) {
		for _, onHost := range linksOnPath(start) {
			if rel, err := filepath.Rel(r.Dir, onHost); err == nil && hostfs.Contains(r.Dir, onHost) {
				listed = append(listed, filepath.ToSlash(rel))
				known.add(filepath.ToSlash(rel))
			}
		}
	}
	for _, start := range gitAutorunPaths {
		follow(start)
	}
	for _, left := range r.LeftOut {
		if known.runs(left.Path) {
			links = append(links, linksBelow(r.Dir, left.Path, leftOutSearchDepth)...)
		}
	}
	// Following one link can make another count, so repeat until no link is taken from the list.
	for count := -1; count != len(links); {
		count = len(links)
		links = slices.DeleteFunc(links, func(link string) bool {
			runs := known.covers(link)
			if runs {
				follow(filepath.Join(r.Dir, link))
			}
			return runs
		})
	}
	slices.Sort(listed)
	return slices.Compact(listed)
}

// leftOutSearchDepth bounds the search for links in a left-out directory, since tools keep whole checkouts there.
const leftOutSearchDepth = 3

// linksBelow returns the links under dir, down to depth levels. All paths are relative to top.
func linksBelow(top, dir string, depth int) (links []string) {
	if info, err := os.Lstat(filepath.Join(top, dir)); err != nil || !info.IsDir() || depth == 0 {
		return nil
	}
	entries, _ := os.ReadDir(filepath.Join(top, dir)) // this user cannot run what cannot be read either
	for _, entry := range entries {
		if name := dir + "/" + entry.Name(); entry.Type() == fs.ModeSymlink {
			links = append(links, name)
		} else if entry.IsDir() {
			links = append(links, linksBelow(top, name, depth-1)...)
		}
	}
	return links
}

// linksOnPath resolves an absolute path. It returns each link on the way and then the final path, whether or
// not anything is there.
func linksOnPath(name string) (trail []string) {
	at := ""
	rest := filepath.ToSlash(name)
	atStart := true // rest starts with the original path or with a link's target
	for rest != "" && len(trail) <= maxHops {
		if atStart && filepath.IsAbs(rest) {
			volume := filepath.VolumeName(rest)
			at = volume + string(filepath.Separator)
			rest = rest[len(volume):]
		}
		var next string
		next, rest, _ = strings.Cut(rest, "/")
		next = filepath.Join(at, next)
		target, err := os.Readlink(next)
		atStart = err == nil
		if atStart {
			trail = append(trail, next)
			rest = filepath.ToSlash(target) + "/" + rest
		} else {
			at = next
		}
	}
	return append(trail, at)
}
