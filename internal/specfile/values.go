package specfile

import (
	"encoding"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/sandbox/sandbox"
)

// The types in this file parse the same text in a file and on the command line.

const unlimited = "unlimited"

// Size is a number of bytes, such as 512M or 1.5GiB, or "unlimited". Every unit
// is a power of 1024, as in Docker.
type Size int64

var sizePattern = regexp.MustCompile(`^(\d+(?:\.\d+)?) ?(?:([kmgt])i?)?b?$`)

// UnmarshalText implements [encoding.TextUnmarshaler].
func (s *Size) UnmarshalText(text []byte) error {
	plain := strings.ToLower(strings.TrimSpace(string(text)))
	if plain == unlimited {
		*s = sandbox.Unlimited
		return nil
	}
	if match := sizePattern.FindStringSubmatch(plain); match != nil {
		n, _ := strconv.ParseFloat(match[1], 64) // too large gives +Inf
		if match[2] != "" {
			n *= math.Pow(1024, float64(1+strings.Index("kmgt", match[2])))
		}
		if 1 <= n && n < 1<<62 {
			*s = Size(n)
			return nil
		}
	}
	return fmt.Errorf("%.40q is not a size, such as 512MiB or %s", text, unlimited)
}

// Count is a positive whole number, or "unlimited".
type Count int

// UnmarshalText implements [encoding.TextUnmarshaler].
func (c *Count) UnmarshalText(text []byte) error {
	var n Amount
	if n.UnmarshalText(text) != nil || n != Amount(int32(n)) {
		return fmt.Errorf("%.40q is not a positive whole number, or %s", text, unlimited)
	}
	*c = Count(n)
	return nil
}

// Whole is a number of things, which may be zero.
type Whole int

// UnmarshalText implements [encoding.TextUnmarshaler].
func (w *Whole) UnmarshalText(text []byte) error {
	n, err := strconv.ParseFloat(strings.TrimSpace(string(text)), 64)
	if err != nil || n < 0 || n != float64(int32(n)) {
		return fmt.Errorf("%.40q is not a whole number", text)
	}
	*w = Whole(n)
	return nil
}

// Amount is a positive number, or "unlimited".
type Amount float64

// UnmarshalText implements [encoding.TextUnmarshaler].
func (a *Amount) UnmarshalText(text []byte) error {
	plain := strings.ToLower(strings.TrimSpace(string(text)))
	if plain == unlimited {
		*a = sandbox.Unlimited
		return nil
	}
	n, err := strconv.ParseFloat(plain, 64)
	if err != nil || !(n > 0) || math.IsInf(n, 0) {
		return fmt.Errorf("%.40q is not a positive number, or %s", text, unlimited)
	}
	*a = Amount(n)
	return nil
}

// Duration is a time such as 30s or 1h30m. A bare number is in seconds.
type Duration time.Duration

// UnmarshalText implements [encoding.TextUnmarshaler].
func (d *Duration) UnmarshalText(text []byte) error {
	plain := strings.ToLower(strings.ReplaceAll(string(text), " ", ""))
	if _, err := strconv.ParseFloat(plain, 64); err == nil {
		plain += "s"
	}
	parsed, err := time.ParseDuration(plain)
	if err != nil || parsed < 0 {
		return fmt.Errorf("%.40q is not a duration, such as 30s", text)
	}
	*d = Duration(parsed)
	return nil
}

// Isolation is one boundary, several with commas, or a list.
type Isolation sandbox.Isolation

// UnmarshalYAML implements [yaml.Unmarshaler].
func (i *Isolation) UnmarshalYAML(node *yaml.Node) error {
	items := []*yaml.Node{node}
	if node.Kind == yaml.SequenceNode {
		items = node.Content
	}
	for _, item := range items {
		var set sandbox.Isolation
		if err := unmarshalScalar(item, &set); err != nil {
			return err
		}
		*i |= Isolation(set)
	}
	return nil
}

// Persistence is a [sandbox.Persistence] whose errors have a line.
type Persistence sandbox.Persistence

// UnmarshalYAML implements [yaml.Unmarshaler].
func (p *Persistence) UnmarshalYAML(node *yaml.Node) error {
	return unmarshalScalar(node, (*sandbox.Persistence)(p))
}

// UnmarshalYAML implements [yaml.Unmarshaler].
func (s *Size) UnmarshalYAML(node *yaml.Node) error { return unmarshalScalar(node, s) }

// UnmarshalYAML implements [yaml.Unmarshaler].
func (c *Count) UnmarshalYAML(node *yaml.Node) error { return unmarshalScalar(node, c) }

// UnmarshalYAML implements [yaml.Unmarshaler].
func (w *Whole) UnmarshalYAML(node *yaml.Node) error { return unmarshalScalar(node, w) }

// UnmarshalYAML implements [yaml.Unmarshaler].
func (a *Amount) UnmarshalYAML(node *yaml.Node) error { return unmarshalScalar(node, a) }

// UnmarshalYAML implements [yaml.Unmarshaler].
func (d *Duration) UnmarshalYAML(node *yaml.Node) error { return unmarshalScalar(node, d) }

// unmarshalScalar parses the text of a scalar node, and adds the node's line to any error.
func unmarshalScalar(node *yaml.Node, into encoding.TextUnmarshaler) error {
	if node.Kind != yaml.ScalarNode {
		return fmt.Errorf("line %d: expected a single value", node.Line)
	}
	if err := into.UnmarshalText([]byte(node.Value)); err != nil {
		return fmt.Errorf("line %d: %w", node.Line, err)
	}
	return nil
}
