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

// CheckLabels refuses what could not label a snapshot or a sandbox.
func CheckLabels(labels map[string]string) error {
	if len(labels) > maxLabels {
		return fmt.Errorf("%w: %d labels, and the most is %d", provider.ErrLimit, len(labels), maxLabels)
	}
	for key, value := range labels {
		switch {
		case len(key)+len(value) > maxLabelBytes:
			return fmt.Errorf("%w: label %.60q has more than %d bytes, with its value", provider.ErrLimit, key, maxLabelBytes)
		case key == "", strings.Contains(key, "="), !utf8.ValidString(key), !utf8.ValidString(value), strings.ContainsFunc(key+value, unicode.IsControl):
			return fmt.Errorf("label %.60q must be a key without '=' and a value, both of plain text", key)
		}
	}
	return nil
}
