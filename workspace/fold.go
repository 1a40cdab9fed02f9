package workspace

// Some filesystems take different names for the same file: they ignore case, Unicode form, certain invisible
// characters, or final dots and spaces. To fold a name is to drop all those differences.

import (
	"regexp"
	"slices"
	"strings"
	"sync"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/cases"
	"golang.org/x/text/unicode/norm"
)

// foldLetters drops the differences of case and of Unicode form, and the characters that HFS+ ignores.
func foldLetters(text string) string {
	if !strings.ContainsFunc(text, func(r rune) bool { return r >= utf8.RuneSelf }) {
		return strings.ToLower(text)
	}
	folded := make([]byte, 0, 2*len(text))
	for text != "" {
		r, size := utf8.DecodeRuneInString(text)
		switch {
		case size == 1 && r == utf8.RuneError:
			folded = append(folded, text[0])
		case !isIgnoredByHFS(r):
			folded = append(folded, foldRune(r)...)
		}
		text = text[size:]
	}
	return string(norm.NFD.Bytes(folded))
}

// foldedRunes caches the results of foldRune, which is slow. Only letters with a case are added, which bounds its size.
var foldedRunes sync.Map

// foldRune returns the case-folded form of r.
func foldRune(r rune) string {
	lower := unicode.ToLower(unicode.ToUpper(r))
	foldsToASCII := lower < utf8.RuneSelf && r != 'İ'
	if foldsToASCII || !unicode.In(r, unicode.Lu, unicode.Ll, unicode.Lt) {
		return string(lower)
	}
	known, ok := foldedRunes.Load(r)
	if !ok {
		known = cases.Fold().String(norm.NFD.String(string(r)))
		foldedRunes.Store(r, known)
	}
	return known.(string)
}

// isIgnoredByHFS reports whether HFS+ skips r when it compares names.
func isIgnoredByHFS(r rune) bool {
	return 0x200c <= r && r <= 0x200f || 0x202a <= r && r <= 0x202e || 0x206a <= r && r <= 0x206f || r == 0xfeff
}

// foldName folds one file name. Two names with the same result collide on some filesystem.
func foldName(name string) string { return strings.TrimRight(foldLetters(name), ". ") }

// foldPath folds each name in a path. It also reads a backslash as a separator, and a colon as the start of a
// stream's name, as Windows does.
func foldPath(path string) string {
	if isPlain(path) {
		return strings.ToLower(path)
	}
	names := splitNames(foldLetters(path))
	for i, name := range names {
		name, _, _ = strings.Cut(name, ":")
		names[i] = strings.TrimRight(name, ". ")
	}
	return strings.Join(slices.DeleteFunc(names, func(name string) bool { return name == "" }), "/")
}

// isPlain reports whether folding would change nothing in a path but its case. Nearly all paths are plain.
func isPlain(path string) bool {
	previous := byte('/')
	for i := range len(path) {
		c := path[i]
		if c <= ' ' || c > '~' || c == ':' || c == '\\' || c == '/' && (previous == '/' || previous == '.') {
			return false
		}
		previous = c
	}
	return previous != '/' && previous != '.'
}

// splitNames splits a path at slashes and backslashes.
func splitNames(path string) []string {
	return strings.FieldsFunc(path, func(r rune) bool { return r == '/' || r == '\\' })
}

// mayBeGitDir reports whether any part of a path may be taken for ".git".
func mayBeGitDir(path string) bool {
	return slices.ContainsFunc(splitNames(foldPath(path)), func(name string) bool {
		return name == ".git" || name == "git~1"
	})
}

// mayLeaveDir reports whether a name may be taken for ".", for ".." or for the root.
func mayLeaveDir(name string) bool {
	return strings.HasPrefix(name, `\`) ||
		slices.ContainsFunc(splitNames(name), func(piece string) bool { return foldName(piece) == "" })
}

var shortName = regexp.MustCompile(`(^|/)[^/.]{1,6}~[0-9]{1,6}(\.[^/.]{1,3})?(/|$)`)

// mayBeShortName reports whether any part of a path has the form of a DOS 8.3 name, which stands for a longer name.
func mayBeShortName(path string) bool {
	return strings.Contains(path, "~") && shortName.MatchString(foldPath(path))
}
