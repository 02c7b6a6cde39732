/* A module for `subid:` in nsswitch.conf that gives every account the one ID FIRST. */
#include <stdbool.h>
#include <stdlib.h>

int shadow_subid_has_range(const char *owner, unsigned long first, unsigned long count, int kind, bool *has) {
    *has = first == FIRST && count == 1;
    return 0;
}

int shadow_subid_list_owner_ranges(const char *owner, int kind, unsigned long **ranges, int *count) {
    *ranges = malloc(2 * sizeof **ranges);
    (*ranges)[0] = FIRST;
    (*ranges)[1] = *count = 1;
    return 0;
}

int shadow_subid_find_subid_owners(unsigned long id, int kind, unsigned **owners, int *count) {
    *owners = NULL;
    *count = 0;
    return 0;
}

void shadow_subid_free(void *memory) {
    free(memory);
}
