package eino

import (
	"cmp"
	"context"
	"path"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"
	"github.com/cloudwego/eino/adk/filesystem"

	"github.com/sandbox/sandbox"
)

// maxMatches is the most that a search may find. eino's interface cannot say that some were left out.
const maxMatches = 10_000

// extensions has the file types whose name is not their only extension.
var extensions = map[string]string{
	"python": "py,pyi", "py": "py,pyi", "rust": "rs", "ruby": "rb", "js": "js,jsx,mjs,cjs", "ts": "ts,tsx,mts,cts",
	"c": "c,h", "cpp": "cc,cpp,cxx,h,hh,hpp", "yaml": "yaml,yml", "markdown": "md", "kotlin": "kt,kts", "csharp": "cs",
}

// GlobInfo finds files by name, and passes over what git ignores. It gives only their paths, and which are directories.
func (b *Backend) GlobInfo(ctx context.Context, req *filesystem.GlobInfoRequest) (all []filesystem.FileInfo, _ error) {
	top, pattern := doublestar.SplitPattern(req.Pattern)
	if !path.IsAbs(top) {
		top = path.Join(req.Path, top)
	}
	matches, err := b.search(ctx, top, sandbox.Search{Names: pattern})
	for _, m := range matches {
		all = append(all, filesystem.FileInfo{Path: path.Join(top, m.Path), IsDir: m.IsDir})
	}
	return all, err
}

// GrepRaw finds lines, and passes over what git ignores. A pattern cannot span lines.
func (b *Backend) GrepRaw(ctx context.Context, req *filesystem.GrepRequest) (all []filesystem.GrepMatch, _ error) {
	if req.Pattern == "" || req.EnableMultiline {
		return nil, mistake("give a pattern for one line")
	}
	s := sandbox.Search{Text: req.Pattern, Names: req.Glob, Context: max(req.BeforeLines, req.AfterLines, 0)}
	if req.CaseInsensitive {
		s.Text = "(?i)" + s.Text
	}
	kinds := cmp.Or(extensions[req.FileType], req.FileType)
	if s.Names == "" && kinds != "" {
		s.Names = "*.{" + kinds + "}"
	}
	if s.Names != "" && !strings.Contains(s.Names, "/") {
		s.Names = "**/" + s.Names
	}
	matches, err := b.search(ctx, cmp.Or(req.Path, "."), s)
	for i, m := range matches {
		name := path.Join(req.Path, m.Path)
		isOfType := kinds == "" || slices.Contains(strings.Split(kinds, ","), strings.TrimPrefix(path.Ext(name), "."))
		near := matches[max(0, i-max(req.AfterLines, 0)):min(len(matches), i+max(req.BeforeLines, 0)+1)]
		isWanted := slices.ContainsFunc(near, func(other sandbox.Match) bool {
			return !other.IsContext && other.Path == m.Path
		})
		if isOfType && isWanted {
			all = append(all, filesystem.GrepMatch{Path: name, Line: m.Line, Content: strings.ToValidUTF8(m.Text, "\uFFFD")})
		}
	}
	return all, err
}

func (b *Backend) search(ctx context.Context, top string, s sandbox.Search) ([]sandbox.Match, error) {
	sb := b.set.Sandbox()
	s.Max = maxMatches
	matches, hasMore, err := sb.Files().Search(ctx, top, s)
	if hasMore {
		return nil, mistake("there are too many matches; narrow the pattern or the path")
	}
	return matches, asMistake(sb, err)
}
