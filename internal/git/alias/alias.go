// Package alias tells which file names some filesystem would take for one another.
package alias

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

// Letters drops the differences of case and of Unicode form, and the characters
// that HFS+ overlooks.
func Letters(text string) string {
	if !strings.ContainsFunc(text, func(r rune) bool { return r >= utf8.RuneSelf }) {
		return strings.ToLower(text)
	}
	folded := make([]byte, 0, 2*len(text))
	for text != "" {
		r, size := utf8.DecodeRuneInString(text)
		switch {
		case size == 1 && r == utf8.RuneError:
			folded = append(folded, text[0])
		case !overlooked(r):
			folded = append(folded, foldRune(r)...)
		}
		text = text[size:]
	}
	return string(norm.NFD.Bytes(folded))
}

// foldedRunes spares the slow part of the work. Only letters with a case get into it.
var foldedRunes sync.Map

func foldRune(r rune) string {
	if lower := unicode.ToLower(unicode.ToUpper(r)); lower < utf8.RuneSelf && r != 'İ' || !unicode.In(r, unicode.Lu, unicode.Ll, unicode.Lt) {
		return string(lower)
	}
	known, ok := foldedRunes.Load(r)
	if !ok {
		known = cases.Fold().String(norm.NFD.String(string(r)))
		foldedRunes.Store(r, known)
	}
	return known.(string)
}

func overlooked(r rune) bool {
	return 0x200c <= r && r <= 0x200f || 0x202a <= r && r <= 0x202e || 0x206a <= r && r <= 0x206f || r == 0xfeff
}

// Name is equal for two names that cannot share a directory everywhere.
func Name(name string) string { return strings.TrimRight(Letters(name), ". ") }

// Path is the file that a path may turn out to be. It also reads a backslash as a
// separator, and a colon as the start of a stream's name, as Windows does.
func Path(path string) string {
	names := pieces(Letters(path))
	for i, name := range names {
		name, _, _ = strings.Cut(name, ":")
		names[i] = strings.TrimRight(name, ". ")
	}
	return strings.Join(slices.DeleteFunc(names, func(name string) bool { return name == "" }), "/")
}

func pieces(path string) []string {
	return strings.FieldsFunc(path, func(r rune) bool { return r == '/' || r == '\\' })
}

// IsGit reports whether any part of a path may be taken for ".git".
func IsGit(path string) bool {
	return slices.ContainsFunc(pieces(Path(path)), func(name string) bool { return name == ".git" || name == "git~1" })
}

// Strays reports whether a name may be taken for ".", for ".." or for the root.
func Strays(name string) bool {
	return strings.HasPrefix(name, `\`) || slices.ContainsFunc(pieces(name), func(piece string) bool { return Name(piece) == "" })
}

var shortName = regexp.MustCompile(`(^|/)[^/.]{1,6}~[0-9]{1,6}(\.[^/.]{1,3})?(/|$)`)

// MayBeShort reports whether any part of a path has the form of a DOS name for a longer one.
func MayBeShort(path string) bool {
	return strings.Contains(path, "~") && shortName.MatchString(Path(path))
}
