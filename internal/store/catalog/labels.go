package catalog

import (
	"fmt"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/sandbox/sandbox/provider"
)

const (
	maxLabels     = 64
	maxLabelBytes = 1024
)

// CheckLabels fails unless labels are few and short enough for a snapshot or a sandbox, and are plain text.
func CheckLabels(labels map[string]string) error {
	if len(labels) > maxLabels {
		return fmt.Errorf("%w: %d labels, and the most is %d", provider.ErrLimit, len(labels), maxLabels)
	}
	for key, value := range labels {
		switch {
		case len(key)+len(value) > maxLabelBytes:
			return fmt.Errorf("%w: label %.60q has more than %d bytes, with its value",
				provider.ErrLimit, key, maxLabelBytes)
		case key == "", strings.Contains(key, "="), !isPlainText(key), !isPlainText(value):
			return fmt.Errorf("label %.60q must be a key without '=' and a value, both of plain text", key)
		}
	}
	return nil
}

// isPlainText reports whether text is UTF-8 without control characters.
func isPlainText(text string) bool {
	return utf8.ValidString(text) && !strings.ContainsFunc(text, unicode.IsControl)
}
