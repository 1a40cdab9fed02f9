// Package alias tells which file names some filesystem would take for one another.
package alias

import (
	"regexp"
	"slices"
	"strings"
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
	var folded strings.Builder
	for text != "" {
		r, size := utf8.DecodeRuneInString(text)
		switch {
		case r == 'ı': // whose capital is I, which is how NTFS compares
			folded.WriteByte('i')
		case !overlooked(r):
			folded.WriteString(text[:size])
		}
		text = text[size:]
	}
	return norm.NFD.String(cases.Fold().String(norm.NFD.String(folded.String())))
}

func overlooked(r rune) bool {
	return 0x200c <= r && r <= 0x200f || 0x202a <= r && r <= 0x202e || 0x206a <= r && r <= 0x206f || r == 0xfeff
}

// Name is equal for two names that cannot share a directory everywhere.
func Name(name string) string { return strings.TrimRight(Letters(name), ". ") }

// Path is the file that a path may turn out to be. It also reads a backslash as a
// separator, and a colon as the start of a stream's name, as Windows does.
func Path(path string) string {
	names := pieces(path)
	for i, name := range names {
		name, _, _ = strings.Cut(name, ":")
		names[i] = Name(name)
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
