package workspace

import (
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/git/alias"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// No pattern here has a slash, so a link in the place of a directory matches too.
var autorunNames = newNameList(strings.Fields(`
	.gitmodules .gitconfig .lfsconfig .githooks .git-hooks .hooks .husky .huskyrc* .pre-commit-config.y*ml
	lefthook* .lefthook* .overcommit.yml .lintstagedrc* lint-staged.config.* .simple-git-hooks*
	.envrc .envrc.* .direnv mise.toml mise.*.toml .mise .mise.* .rtx.toml .autoenv* .rvmrc .gdbinit .lldbinit .cargo
	.vscode *.code-workspace .idea .run .fleet .zed .helix .devcontainer .devcontainer.json .gitpod.yml
	.exrc .vimrc .lvimrc .nvimrc .nvim.lua .dir-locals.el .dir-locals-2.el *.sublime-project
	.claude .codex .cursor .gemini .mcp.json .windsurf .kiro .roo .continue .amazonq .opencode opencode.json* .aider.conf.yml
	.github .gitlab .gitlab-ci.y*ml .gitea .forgejo .circleci .buildkite .travis.yml .drone.yml .woodpecker* .cirrus.*
	.semaphore .teamcity .tekton .builds .build.yml jenkinsfile* azure-pipelines*.y*ml .azure-pipelines
	bitbucket-pipelines.yml appveyor.yml .appveyor.yml cloudbuild.y*ml buildspec.y*ml`))

// An autorun knows which paths run by themselves on the host.
type autorun struct {
	prefix string
	// obeyed and above hold folded paths: the former with all below them.
	obeyed, above map[string]bool
}

func newAutorun(r record) autorun {
	a := autorun{r.Prefix, map[string]bool{}, map[string]bool{}}
	for _, name := range r.Obeyed {
		a.add(name)
	}
	return a
}

func (a autorun) add(name string) {
	name = path.Clean(alias.Path(name))
	a.obeyed[name] = true
	addParents(a.above, name)
}

func addParents(set map[string]bool, name string) {
	for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
		set[dir] = true
	}
}

func (a autorun) runs(name string) bool {
	return autorunNames.covers(a.prefix+name, false) || within(a.obeyed, path.Clean(alias.Path(name)))
}

// covers adds the paths that could stand in for one that runs.
func (a autorun) covers(name string) bool {
	return a.runs(name) || alias.MayBeShort(name) || a.above[path.Clean(alias.Path(name))]
}

// within reports whether a set holds a relative path, or a directory above it.
func within(set map[string]bool, name string) bool {
	for !set[name] && name != "." {
		name = path.Dir(name)
	}
	return set[name]
}

// looksLikeRepository reports whether git, run in such a directory, might obey the files in it.
// It takes the entries of both sides, since a removal may be skipped.
func looksLikeRepository(entries []merkle.Node) bool {
	var head, other bool
	for _, entry := range entries {
		name := alias.Path(entry.Name)
		head = head || name == "head" && !entry.Mode.IsDir()
		other = other || slices.Contains([]string{"objects", "refs", "commondir", "config"}, name)
	}
	return head && other
}

// findObeyed returns the paths in the checkout that git's own files lead to, and
// those that lie behind a link which runs by itself.
func findObeyed(r record, gitsOwn, links []string) (obeyed []string) {
	known := newAutorun(r)
	follow := func(start string) {
		for _, place := range trailOf(start) {
			if rel, err := filepath.Rel(r.Dir, place); err == nil && hostfs.Contains(r.Dir, place) {
				obeyed = append(obeyed, filepath.ToSlash(rel))
				known.add(filepath.ToSlash(rel))
			}
		}
	}
	for _, start := range gitsOwn {
		follow(start)
	}
	for _, left := range r.LeftOut {
		if known.runs(left.Path) {
			links = append(links, linksBelow(r.Dir, left.Path, unseenDepth)...)
		}
	}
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
	slices.Sort(obeyed)
	return slices.Compact(obeyed)
}

// unseenDepth is how far a left-out directory is searched, since tools keep whole checkouts in theirs.
const unseenDepth = 3

func linksBelow(top, dir string, depth int) (links []string) {
	if info, err := os.Lstat(filepath.Join(top, dir)); err != nil || !info.IsDir() || depth == 0 {
		return nil
	}
	entries, _ := os.ReadDir(filepath.Join(top, dir)) // nor can this user run what cannot be read
	for _, entry := range entries {
		if name := dir + "/" + entry.Name(); entry.Type() == fs.ModeSymlink {
			links = append(links, name)
		} else if entry.IsDir() {
			links = append(links, linksBelow(top, name, depth-1)...)
		}
	}
	return links
}

// trailOf returns each link on the way to an absolute path, and where that ends,
// whether or not anything is there.
func trailOf(name string) (trail []string) {
	at, rest := "", filepath.ToSlash(name)
	for fresh := true; rest != "" && len(trail) <= maxHops; {
		if volume := filepath.VolumeName(rest); fresh && filepath.IsAbs(rest) {
			at, rest = volume+string(filepath.Separator), rest[len(volume):]
		}
		var next string
		next, rest, _ = strings.Cut(rest, "/")
		next = filepath.Join(at, next)
		target, err := os.Readlink(next)
		if fresh = err == nil; fresh {
			trail, rest = append(trail, next), filepath.ToSlash(target)+"/"+rest
		} else {
			at = next
		}
	}
	return append(trail, at)
}
