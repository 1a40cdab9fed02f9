package specfile

import (
	"errors"
	"fmt"
	"slices"

	"go.yaml.in/yaml/v3"
)

// newestVersion is the last that this release reads. A file that names none has version 1.
const newestVersion = 1

// checkVersion comes before the keys, since a later version may have others.
func checkVersion(root *yaml.Node) error {
	if root.Kind != yaml.MappingNode {
		return nil
	}
	for pair := range slices.Chunk(root.Content, 2) {
		if pair[0].Value != "version" {
			continue
		}
		var version Count
		if fromNode(resolve(pair[1]), &version) != nil || version < 1 {
			return fmt.Errorf("line %d: the version is that of the file's format; write %d, or leave it out", pair[0].Line, newestVersion)
		}
		if version > newestVersion {
			return fmt.Errorf("%w: it has version %d, and this release reads up to %d; upgrade", errors.ErrUnsupported, version, newestVersion)
		}
	}
	return nil
}
