package catalog

import "strings"

// NameIn is the reverse of [FileName]. It returns "" for a name that FileName does not give.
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
