package catalog

import (
	"fmt"
	"regexp"
	"strings"
)

var validName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$`)

// CheckName fails unless name can be the name of a sandbox, a volume or a namespace.
func CheckName(name string) error {
	if !validName.MatchString(name) {
		return fmt.Errorf("%.80q is not a name: use up to 64 letters, digits, '.', '_' and '-', "+
			"and start with a letter or digit", name)
	}
	return nil
}

// FileName returns the file name for a name of the given kind. It escapes capitals and dots, so that names stay
// distinct on a filesystem that ignores case, or drops a final dot.
func FileName(kind, name string) string {
	var escaped strings.Builder
	for _, letter := range name {
		if 'A' <= letter && letter <= 'Z' || letter == '.' {
			escaped.WriteByte('!')
		}
		escaped.WriteRune(letter)
	}
	return kind + "-" + strings.ReplaceAll(strings.ToLower(escaped.String()), "!.", "!_")
}

// ParseFileName is the reverse of [FileName], for a file of any kind. It does not check the result.
func ParseFileName(file string) (kind, name string) {
	kind, escaped, _ := strings.Cut(file, "-")
	parts := strings.Split(strings.ReplaceAll(escaped, "!_", "."), "!")
	for i, part := range parts {
		if i > 0 && part != "" {
			parts[i] = strings.ToUpper(part[:1]) + part[1:]
		}
	}
	return kind, strings.Join(parts, "")
}

// NameIn is the reverse of [FileName], for a known kind. It returns "" if FileName cannot have made fileName.
func NameIn(kind, fileName string) string {
	var name strings.Builder
	isEscaped := false
	for _, letter := range strings.TrimPrefix(fileName, kind+"-") {
		switch {
		case isEscaped && letter == '_':
			name.WriteByte('.')
		case isEscaped:
			name.WriteString(strings.ToUpper(string(letter)))
		case letter != '!':
			name.WriteRune(letter)
		}
		isEscaped = letter == '!'
	}
	if FileName(kind, name.String()) != fileName {
		return ""
	}
	return name.String()
}
