"""Who is asking."""

from dataclasses import dataclass

from normcheck.schema.service import Role


@dataclass(frozen=True)
class Caller:
    token_id: str | None
    name: str
    role: Role

    def may(self, role: Role) -> bool:
        return self.role in (role, "admin") or (self.role, role) == ("submit", "read")


# Whoever reaches a service that has never had a token.
ANYONE = Caller(None, "anyone", "admin")
